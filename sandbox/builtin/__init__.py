"""The built-in harness: a tool loop that runs in an agent's sandbox."""
