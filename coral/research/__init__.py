"""What keeps a task's agents learning: their prompts, heartbeats, warm start and migration."""
