from coral.grader.history import earlier_attempts
from coral.types import Attempt


def read_attempts(coral_dir: object = None, island_id: object = None) -> list[Attempt]:
    """The run's latest attempts, oldest first. They come from the host, so no folder is read."""
    return [attempt for attempt in reversed(earlier_attempts()) if attempt.agent_id != "seed"]
