"""Builds each turn's prompt from this workspace. Commit a change here, and the next turn has it."""

from pathlib import Path


def compose(context):
    messages = [{"role": "system", "content": context.read("AGENTS.md")}]
    for path in sorted(Path("memory").glob("*.md")):
        messages.append({"role": "system", "content": context.read(str(path))})
    if skills := sorted(Path("skills").glob("*/SKILL.md")):
        listing = "\n".join(f"- {path}: {path.read_text().partition(chr(10))[0]}" for path in skills)
        messages.append({"role": "system", "content": f"Your skills, to read when one fits:\n{listing}"})
    for event in context.inputEvents:
        text = "\n".join(part.get("text", "") for part in event["data"]["content"])
        messages.append({"role": "user", "content": f"From {event['data']['from']} ({event['id']}):\n{text}"})
    return messages
