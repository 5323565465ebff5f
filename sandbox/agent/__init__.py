"""The part of the supervisor that serves an agent: its worktree and its `coral` command."""
