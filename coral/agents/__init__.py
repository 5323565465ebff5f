"""Agents: a sandbox, a mailbox and a harness each, and the loop that gives them turns."""
