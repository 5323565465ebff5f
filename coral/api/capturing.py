"""Feeds this machine's screen to the screen plugin. Only the operator's own command does that."""

from __future__ import annotations

import itertools
import re
import subprocess
import time
import zlib
from urllib.parse import quote

import mss
import mss.tools

from coral.api.run import Run
from coral.errors import CoralError
from coral.text import one_line


def capture(run: Run, monitor: int, seconds: float, frames: int | None) -> None:
    run.plugin("screen", diff=False)
    try:
        with mss.MSS() as display:
            if monitor >= len(display.monitors):
                raise CoralError(f"There is no monitor {monitor}. The last is {len(display.monitors) - 1}.")
            last = None
            for number in itertools.islice(itertools.count(), frames):
                time.sleep(seconds * bool(number))
                shot = display.grab(display.monitors[monitor])
                if (now := zlib.crc32(shot.raw)) != last:
                    last, picture = now, mss.tools.to_png(shot.rgb, shot.size, level=1) or b""
                    answer = run.feed_plugin("screen", "frames", picture, {"x-app": quote(_foreground_app())})
                    if answer.status >= 400:
                        raise CoralError(
                            f"The plugin refused a frame: "
                            f"{one_line(answer.body.decode(errors='replace'), 200)}"
                        )
    except mss.ScreenShotError as error:
        raise CoralError(f"The screen cannot be captured: {error}. That takes an X display.") from error


def _foreground_app() -> str:
    """Empty without xprop, or without a window manager."""
    active = _xprop("-root", "32x", "_NET_ACTIVE_WINDOW")
    # 0x0 means that none has the focus. Given that id, xprop would take the pointer and wait for a click.
    window = re.search(r"0x[1-9a-f][0-9a-f]*", active)
    names = re.findall(r'"([^"]*)"', _xprop("-id", window[0], "WM_CLASS")) if window else []
    return names[-1] if names else ""


def _xprop(*arguments: str) -> str:
    try:
        return subprocess.run(["xprop", *arguments], capture_output=True, errors="replace", timeout=5).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
