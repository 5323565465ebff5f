"""Files that ship with coral: image recipes, ready tasks and snapshots, and the template of a new task."""

from pathlib import Path

IMAGES = Path(__file__).parent / "images"
GRADERS = Path(__file__).parent / "graders"
SNAPSHOTS = Path(__file__).parent / "snapshots"
SKILL = Path(__file__).parent / "skill/SKILL.md"
TASK_TEMPLATE = Path(__file__).parent / "template"


def find_blueprint(path: Path) -> Path:
    """A bare name that is nothing in the current folder may be that of a snapshot here."""
    shipped = SNAPSHOTS / path.name
    return shipped if len(path.parts) == 1 and not path.exists() and shipped.is_dir() else path
