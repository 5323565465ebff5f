"""Swarms: agents that message each other, and that change as a whole only by a human's approval."""
