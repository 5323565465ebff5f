"""The faults. A seed fixes what is done and after how long, though not what a run has reached by then."""

import collections
import contextlib
import math
import os
import random
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import docker

from tests.faults.relay import EngineRelay
from tests.faults.swarms import Swarm
from tests.faults.tasks import ModelTask, Task
from tests.faults.upstream import INSTEAD, MIDWAY
from tests.lab import Lab

_KILLS_A_RUN = 10
_KILLS_A_ROUND = 50
_MIB = 1024**2


@dataclass
class Plan:
    lab: Lab
    chance: random.Random
    kills: int
    figures: collections.Counter

    @property
    def rounds(self):
        return range(math.ceil(self.kills / _KILLS_A_ROUND))

    def pause(self, longest):
        time.sleep(self.chance.uniform(0, longest))

    @contextlib.contextmanager
    def running(self, kind, **options):
        with kind(self.lab, self.figures, **options) as run:
            run.launch()
            run.await_start()
            with run.operated():
                run.await_progress()
                yield run


def kill_hosts(plan):
    for done in range(0, plan.kills, 2 * _KILLS_A_RUN):
        both = min(plan.kills - done, 2 * _KILLS_A_RUN)
        for kind, kills in ((Task, both - both // 2), (Swarm, both // 2)):
            with kind(plan.lab, plan.figures) as run:
                for number in range(kills):
                    moment = plan.chance.choice(["resuming", "working", "working", "stopping"])
                    _kill_host(plan, run, ["creating", "working"][number] if number < 2 else moment)


def _kill_host(plan, run, moment):
    moment = "creating" if moment == "resuming" and not run.exists else moment
    run.launch()
    with run.operated():
        if moment in ("creating", "resuming"):
            # Python's own start is of no interest, and takes a time that differs from machine to machine.
            run.until(run.is_live)
            plan.pause(plan.chance.choice([0.05, 0.3, 1]))
        else:
            run.await_start()
            run.await_progress()
            plan.pause(2)
        if moment == "stopping":
            run.host.terminate()
            plan.pause(0.3)
        run.kill()
    if run.host.returncode == 0 and moment == "stopping":  # It was quicker than the kill.
        return _kill_host(plan, run, moment)
    assert run.host.returncode == -9, run.console
    return run.check(f"kills while {moment}")


def kill_containers(plan):
    for kind in (Task, Swarm):
        with plan.running(kind) as run, contextlib.closing(docker.from_env()) as client:
            for role in (role for _ in plan.rounds for role in run.roles):
                plan.pause(0.5)
                end = plan.chance.choice(
                    [client.api.kill, lambda id: client.api.remove_container(id, force=True)]
                )
                run.until(lambda role=role, end=end: _end_all(run, role, end))
                run.await_progress()
                run.check(f"killed {role}s")


def _end_all(run, role, end):
    ended = 0
    for container in run.containers():
        if (container["Labels"]["coral.role"], container["State"]) == (role, "running"):
            with contextlib.suppress(docker.errors.APIError):  # It has just ended by itself.
                end(container["Id"])
                ended += 1
    return ended


def lose_engine(plan):
    with contextlib.closing(EngineRelay(plan.lab.folder / "engine.sock")) as relay:
        for kind in (Task, Swarm):
            with plan.running(kind, env=relay.env) as run:
                for seconds in (seconds for _ in plan.rounds for seconds in (0, 1)):
                    plan.pause(0.5)
                    relay.cut()
                    time.sleep(seconds)
                    relay.mend()
                    run.await_progress()
                    run.check("short outages")
                if len(plan.rounds) > 1:  # The host's patience would take up much of a short session.
                    relay.cut()
                    run.await_failure("No Docker engine answers")
                    relay.mend()
                    run.launch()
                    run.await_start()
                    run.await_progress()
                    run.check("long outages")


def fill_disk(plan):
    for kind in (Task, Swarm):
        with (
            small_disk(plan.lab) as (disk, floor),
            plan.running(kind, parent=disk, env={"CORAL_MIN_FREE_DISK": f"{floor // 1024}K"}) as run,
        ):
            for _ in plan.rounds:
                plan.pause(1)
                with contextlib.suppress(OSError), (disk / "filler").open("wb", 0) as filler:
                    for _ in range(64 * 16):
                        filler.write(bytes(_MIB // 16))
                run.await_failure("is full")
                assert "Traceback" not in plan.lab.coral("status", "--run", run.path, code=None).errors
                (disk / "filler").unlink()
                run.check("full disks")
                run.launch()
                run.await_start()
                run.await_progress()


@contextlib.contextmanager
def small_disk(lab):
    """Gives a folder where 64 MiB are too much, and the free space at which a run there is to stop."""
    if os.getuid():  # Only root can mount, so others meet the floor on free space and no failing write.
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            yield Path(folder), shutil.disk_usage(folder).free - 48 * _MIB
        return
    folder = Path(tempfile.mkdtemp(dir=lab.folder))
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=48M", "tmpfs", folder], check=True)
    try:
        yield folder, _MIB
    except BaseException:
        shutil.copytree(folder, f"{folder}-kept", symlinks=True, ignore=shutil.ignore_patterns("*.sock"))
        raise
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def spoil_model(plan):
    faults = [*MIDWAY, *INSTEAD]
    if len(plan.rounds) == 1:
        faults = ["stall midway", "cut stream", "wrong shapes"]
    with plan.running(ModelTask) as run:
        for fault in (fault for _ in plan.rounds for fault in plan.chance.sample(faults, len(faults))):
            run.upstream.faults.append(fault)
            run.until(lambda: not run.upstream.faults)
            run.await_progress()
            run.check("model faults")


SCENARIOS = {
    "host": kill_hosts,
    "containers": kill_containers,
    "engine": lose_engine,
    "disk": fill_disk,
    "model": spoil_model,
}
