"""Builds each turn's prompt from this workspace. Commit a change here, and the next turn has it."""


def compose(context):
    routes = ", ".join(f"{route['from']} -> {route['to']}" for route in context.swarm["routes"])
    reports = [
        f"From {event['data']['from']}, after the turn {', '.join(event['causation']) or 'of nobody'}:\n"
        + "\n".join(part.get("text", "") for part in event["data"]["content"])
        for event in context.inputEvents
    ]
    return [
        {"role": "system", "content": context.read("AGENTS.md")},
        {"role": "system", "content": f"{context.read('memory/findings.md')}\nThe routes are: {routes}."},
        *({"role": "user", "content": report} for report in reports),
    ]
