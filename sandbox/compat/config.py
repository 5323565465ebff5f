from types import SimpleNamespace

from coral.grader import GraderConfig

__all__ = ["AgentConfig", "CoralConfig", "GraderConfig", "SharingConfig", "TaskConfig", "WorkspaceConfig"]

# Graders build these only to start a judging agent, which `get_runtime` refuses with the replacement.
AgentConfig = CoralConfig = SharingConfig = TaskConfig = WorkspaceConfig = SimpleNamespace
