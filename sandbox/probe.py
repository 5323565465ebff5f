"""Reports, from inside a sandbox, what it really may do. `coral doctor` runs it."""

from __future__ import annotations

import json
import os
import resource
import socket
import sys
import threading
import time

from coral.sandbox import paths


def _facts() -> dict[str, object]:
    with open("/proc/self/status") as file:
        status = {name: value.strip() for name, _, value in (line.partition(":") for line in file)}
    if os.access(paths.WORKSPACE, os.W_OK):
        os.mkdir(f"{paths.WORKSPACE}/probe")
    scratch = os.statvfs(paths.TEMP)
    started, used = time.monotonic(), time.process_time()
    while time.monotonic() - started < 1:
        pass
    return {
        "uid": os.getuid(),
        "capabilities": int(status["CapEff"], 16) | int(status["CapBnd"], 16),
        "no_new_privileges": status.get("NoNewPrivs") == "1",
        "seccomp": status.get("Seccomp") == "2",
        "read_only_root": bool(os.statvfs("/").f_flag & os.ST_RDONLY),
        "interfaces": [name for _, name in socket.if_nameindex()],
        "file_size": resource.getrlimit(resource.RLIMIT_FSIZE)[1],
        "scratch_size": scratch.f_blocks * scratch.f_frsize,
        "cpu_share": time.process_time() - used,
    }


def main() -> None:
    """Each overrun is bounded, so that a limit which is not in force does the host no harm."""
    test, amount = sys.argv[1], int(sys.argv[2])
    if test == "memory":
        print(len(b"x" * amount))
    elif test == "pids":
        for _ in range(amount):
            threading.Thread(target=time.sleep, args=(5,), daemon=True).start()
    else:
        print(json.dumps(_facts()))
