"""Runs Git on a repository that the host owns, with none of the operator's or anyone's configuration."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import resource
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from coral.durable import write_whole
from coral.errors import CoralError
from coral.sandbox.channel import start_thread

_CONFIG = """\
[core]
\trepositoryformatversion = 0
\tbare = true
\thooksPath = /dev/null
\tquotePath = false
\tattributesFile = /dev/null
\texcludesFile = /dev/null
[gc]
\tauto = 0
"""
_NEARLY_FULL = 1024**2


class GitError(CoralError):
    pass


class Bound(NamedTuple):
    """For a command that reads what a sandbox or a blueprint wrote."""

    seconds: int
    memory: int


LISTING = Bound(10, 256 * 1024**2)
CONTENT = Bound(60, 2 * 1024**3)


@functools.cache
def _gitpython() -> tuple[Any, str]:
    program = shutil.which("git")
    if program is None:
        raise CoralError("coral needs Git, and there is no `git` on the PATH. Install it.")
    import git

    return git.Git, program


def make_bare_repository(path: Path) -> None:
    """Its configuration comes last, so one that a kill or a full disk left half made has none."""
    if (path / "config").exists():
        return
    for folder in ("objects/pack", "objects/info", "refs/heads"):
        (path / folder).mkdir(parents=True, exist_ok=True)
    (path / "HEAD").write_text("ref: refs/heads/seed\n")
    write_whole(path / "config", _CONFIG.encode())


def repositories_in(folder: Path, pattern: str) -> list[Path]:
    """Leaves out those that are half made, and so hold nothing."""
    return [config.parent for config in folder.glob(f"{pattern}/config")]


def require_untouched(path: Path) -> None:
    """A run folder may be someone else's, and a repository's configuration can run programs."""
    config = path / "config"
    pointers = any(os.path.lexists(path / name) for name in ("commondir", "objects/info/alternates"))
    if pointers or not config.is_file() or config.read_bytes() != _CONFIG.encode():
        raise CoralError(
            f"The Git configuration of {path} is not the one that coral wrote, so it is not used."
        )


class Git:
    def __init__(self, git_dir: Path, **variables: str) -> None:
        self._git_dir = git_dir = git_dir.absolute()
        self._variables = {
            "GIT_DIR": str(git_dir),
            **dict.fromkeys(("GIT_CONFIG_GLOBAL", "HOME", "XDG_CONFIG_HOME"), os.devnull),
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_NO_REPLACE_OBJECTS": "1",
            **variables,
        }

    @contextlib.contextmanager
    def stream(
        self,
        *arguments: str,
        feed: bytes | IO[bytes] = b"",
        cwd: Path | None = None,
        bound: Bound | None = None,
    ) -> Iterator[IO[bytes]]:
        """Git's output, as it comes. Leaving before its end stops Git, and is no error."""
        runner, program = _gitpython()
        inherited = [
            f"-u{name}" for name in os.environ if name.startswith("GIT_") and name not in self._variables
        ]
        # GitPython would run in our own folder, without a word, if it could not enter the one it was given.
        place = ["-C", str(cwd or self._git_dir)]
        command = [*(["env", *inherited] if inherited else []), program, *place, *arguments]
        with contextlib.ExitStack() as stack:
            source = None if isinstance(feed, bytes) else feed
            if isinstance(feed, bytes) and feed:
                source = stack.enter_context(tempfile.TemporaryFile())
                source.write(feed)
            if source:
                source.seek(0)
                source.flush()
            # A session of its own keeps the terminal's Ctrl-C from failing a submission halfway.
            running = runner("/").execute(
                command, istream=source, as_process=True, env=self._variables, start_new_session=True
            )
            process = stack.enter_context(running.proc)
            if bound:
                _lower_limit(process.pid, resource.RLIMIT_CPU, bound.seconds)
                _lower_limit(process.pid, resource.RLIMIT_DATA, bound.memory)
            # Hostile objects can make Git warn without end, and a full pipe would block it.
            errors = bytearray()
            reader = start_thread(_keep_start, process.stderr, errors)
            stack.callback(reader.join)
            stack.callback(process.kill)
            yield process.stdout
            if not process.stdout.read(1) and process.wait():
                reader.join()
                # Git's words cannot tell, since a hostile pack can put any path into them.
                if shutil.disk_usage(self._git_dir).free < _NEARLY_FULL:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                reason = errors.decode(errors="replace").strip() or "it took too long"
                raise GitError(f"git {arguments[0]} failed: {reason}")

    def run(self, *arguments: str, **options: Any) -> bytes:
        with self.stream(*arguments, **options) as output:
            return output.read()


def _lower_limit(pid: int, kind: int, most: int) -> None:
    """The operator's own `ulimit` may be lower still, and cannot be raised."""
    own, _ = resource.getrlimit(kind)
    resource.prlimit(pid, kind, (most if own == resource.RLIM_INFINITY else min(most, own),) * 2)


def _keep_start(pipe: IO[bytes], kept: bytearray) -> None:
    kept += pipe.read(2000)
    while pipe.read(65536):
        pass
