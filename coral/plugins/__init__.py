"""Plugins: each has a sandbox of its own, with a runtime that lets the world in and a command for agents."""
