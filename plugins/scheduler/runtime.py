"""Tells each agent when one of its schedules is due."""

import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from schedules import Schedule, opened, period

RETRY = timedelta(seconds=30)


class Clock:
    def __init__(self, context: Any) -> None:
        self._context = context
        self._tick = max(int(context.env.get("CORAL_SCHEDULER_TICK_MS", 1000)), 10) / 1000
        self._not_before: dict[str, datetime] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopping.wait(self._tick):
            with opened(Path(self._context.stateRoot)) as schedules:
                now = datetime.now(UTC)
                for key, schedule in schedules.items():
                    due, every = datetime.fromisoformat(schedule["nextAt"]), period(schedule["every"])
                    if max(due, self._not_before.get(key, due)) > now:
                        continue
                    try:
                        self._context.emit(_fired(key, schedule))
                    except Exception as refusal:
                        print(f"{key}: {refusal}", flush=True)
                        self._not_before[key] = now + RETRY
                    else:
                        schedule["nextAt"] = (due + every * ((now - due) // every + 1)).isoformat()


def _fired(key: str, schedule: Schedule) -> dict[str, object]:
    part = {
        "type": "schedule.fired",
        "name": schedule["name"],
        "schedule": {"every": schedule["every"]},
        "note": schedule["note"],
        "scheduledAt": schedule["nextAt"],
    }
    # The host drops a repeat, so a crash before the next time is saved does not fire it twice.
    source = {"externalRef": f"{key}/{schedule['nextAt']}"}
    data = {"to": [f"agent/{schedule['agentId']}"], "content": [part], "source": source}
    return {"type": "communication.sent", "data": data}


def start(context: Any) -> Clock | None:
    return Clock(context) if context.mode == "live" else None
