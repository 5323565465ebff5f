"""Sealed grading: a queue of attempts, and a fresh pair of sandboxes for each."""
