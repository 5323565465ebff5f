"""Files that ship with coral: image recipes, ready tasks and the template of a new task."""

from pathlib import Path

IMAGES = Path(__file__).parent / "images"
GRADERS = Path(__file__).parent / "graders"
SKILL = Path(__file__).parent / "skill/SKILL.md"
TASK_TEMPLATE = Path(__file__).parent / "template"
