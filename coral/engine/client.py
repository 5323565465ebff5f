"""The connection to the engine, and the calls that coral makes on it."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

import docker
import docker.errors
import docker.utils
import urllib3

from coral.engine.spec import HOST_LABEL, IMAGE_LABEL, LOCALHOST_LABEL, Image
from coral.errors import CoralError
from coral.sandbox.channel import start_thread

PATIENCE_SECONDS = 20

_GONE_OR_GOING = (404, 409)
_END_SECONDS = 5
_T = TypeVar("_T")


class EngineError(CoralError):
    pass


class Unreachable(EngineError):
    pass


def host_identity(pid: int) -> str | None:
    """Names a living process in a way that a later one with the same pid does not match."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if state == "Z" else f"{os.stat('/proc/self/ns/pid').st_ino}:{pid}:{fields[18]}"


class Engine:
    def __init__(self, runtime: str | None = None) -> None:
        self.runtime = runtime
        self.host_id = f"{host_identity(os.getpid())}:{os.urandom(4).hex()}"
        self.endpoint = os.environ.get("DOCKER_HOST") or "the current Docker context"
        with self.calling("connect"):
            if not os.environ.get("DOCKER_HOST"):
                self.endpoint = docker.ContextAPI.get_current_context().Host or self.endpoint
            self.api: Any = docker.from_env(timeout=600, max_pool_size=64).api
        # The operator's proxy variables are not meant for this socket, and looking them up is slow.
        self.api.trust_env = False
        self._silent_since: float | None = None
        self._line: Any = None
        self._line_broke = threading.Event()
        self._line_lock = threading.Lock()
        self._creations = threading.Condition()
        self._creating, self._may_create = 0, True

    @contextlib.contextmanager
    def calling(self, action: str) -> Iterator[None]:
        try:
            yield
        except docker.errors.APIError as error:
            raise EngineError(f"The Docker engine could not {action}: {error.explanation}") from error
        except (docker.errors.DockerException, OSError, urllib3.exceptions.HTTPError) as error:
            fix = (
                "You may not use it: join the docker group, and log in again."
                if "PermissionError" in repr(error)
                else "Start Docker, or set DOCKER_HOST to an engine on this machine."
            )
            raise Unreachable(f"No Docker engine answers at {self.endpoint}. {fix}") from error

    def create_container(self, config: dict[str, Any]) -> Any:
        with self._creations:
            if not self._may_create:
                raise EngineError("The host is stopping, so it starts no container.")
            self._creating += 1
        try:
            with self.calling("create a container"):
                return self.api.create_container_from_config(config)
        finally:
            with self._creations:
                self._creating -= 1
                self._creations.notify_all()

    def stop_creating(self) -> None:
        """Returns once every container that it will ever make can be listed."""
        with self._creations:
            self._may_create = False
            self._creations.wait_for(lambda: not self._creating, PATIENCE_SECONDS)

    def patiently(self, action: Callable[[], _T]) -> _T:
        """Repeats it while the engine is away, as for a restart. All callers share one wait."""
        while True:
            try:
                result = action()
            except Unreachable:
                since = self._silent_since = self._silent_since or time.monotonic()
                if time.monotonic() - since > PATIENCE_SECONDS:
                    raise
                time.sleep(0.2)
            else:
                self._silent_since = None
                return result

    def next_outage(self) -> threading.Event:
        """Set when an idle connection breaks. A container's own cannot tell that from the container's end."""

        def hold(line: Iterator[object], broke: threading.Event) -> None:
            with contextlib.suppress(Exception):  # Closing it from another thread can raise anything.
                list(line)
            broke.set()

        with self._line_lock, self.calling("report events"):
            if not self._line or self._line_broke.is_set():
                self._line = self.api.events(filters={"label": f"{HOST_LABEL}=nobody"})
                self._line_broke = threading.Event()
                start_thread(hold, self._line, self._line_broke)
            return self._line_broke

    def close(self) -> None:
        if self._line:
            with contextlib.suppress(Exception):  # It may be breaking just now.
                self._line.close()
        self.api.close()

    def describe(self) -> dict[str, Any]:
        with self.calling("describe itself"):
            return dict(self.api.info())

    def find_image(self, name: str) -> Image | None:
        def inspect() -> Any:
            with self.calling(f"look for the image {name}"), contextlib.suppress(docker.errors.NotFound):
                return self.api.inspect_image(name)

        if not (found := self.patiently(inspect)):
            return None
        config = found.get("Config") or {}
        variables = dict(entry.partition("=")[::2] for entry in config.get("Env") or ())
        return Image(
            found["Id"], variables.get("PATH", Image.path), LOCALHOST_LABEL in (config.get("Labels") or {})
        )

    def pull_image(self, name: str) -> Iterator[str]:
        repository, tag = docker.utils.parse_repository_tag(name)
        with self.calling(f"pull {name}"):
            for line in self.api.pull(repository, tag or "latest", stream=True, decode=True):
                if "error" in line:
                    raise EngineError(f"The Docker engine could not pull {name}: {line['error']}")
                yield f"{line.get('status', '')} {line.get('progress', '')}"

    def import_image(self, archive: IO[bytes], name: str) -> None:
        repository, tag = name.split(":")
        with self.calling("import an image"):
            reply = self.api.import_image_from_data(
                archive, repository, tag, changes=[f"LABEL {IMAGE_LABEL}=debian"]
            )
        if '"error"' in reply:
            raise EngineError(f"The Docker engine could not import an image: {reply}")

    def commit(self, container: str, name: str, labels: dict[str, str]) -> None:
        repository, tag = name.split(":")
        with self.calling("save an image"):
            self.api.commit(container, repository, tag, conf={"Labels": labels})

    def read_folder(self, image: Image, path: str, archive: IO[bytes]) -> None:
        """Writes it as a tar file. The container that it is read from never starts."""
        config = {"Image": image.id, "Cmd": ["true"], "Labels": {HOST_LABEL: self.host_id}}
        container = self.create_container(config)["Id"]
        try:
            self.read_from_container(container, path, archive)
        finally:
            self.remove_container(container)

    def read_from_container(self, container: str, path: str, archive: IO[bytes]) -> None:
        with self.calling(f"read {path} from a container"):
            chunks = self.api.get_archive(container, path)[0]
        archive.writelines(chunks)

    def images(self) -> list[dict[str, Any]]:
        with self.calling("list images"):
            return list(self.api.images(filters={"label": IMAGE_LABEL}))

    def remove_image(self, name: str) -> None:
        with self.calling(f"remove the image {name}"):
            self.api.remove_image(name)

    def containers(self, label: str = HOST_LABEL, *, sizes: bool = False) -> list[dict[str, Any]]:
        with self.calling("list containers"):
            return list(self.api.containers(all=True, size=sizes, filters={"label": label}))

    def abandoned_containers(self, label: str = HOST_LABEL) -> list[dict[str, Any]]:
        """Those whose host process has ended. One from another pid namespace cannot be judged."""

        def is_abandoned(owner: str) -> bool:
            namespace, *rest = owner.split(":")
            ours = namespace == self.host_id.split(":")[0]
            return ours and host_identity(int(rest[0])) != owner.rpartition(":")[0]

        return [
            found for found in self.containers(label) if is_abandoned(found["Labels"].get(HOST_LABEL, ""))
        ]

    def await_removal(self, container: str, seconds: float) -> None:
        with contextlib.suppress(EngineError), self.calling("wait for a container"):
            self.api.wait(container, timeout=seconds, condition="removed")

    def remove_container(self, container: str) -> None:
        """Returns once it is gone, even if the engine had begun to remove it by itself."""
        self.patiently(lambda: self._remove_container(container))

    def _remove_container(self, container: str) -> None:
        with self.calling("remove a container"):
            for _ in range(1500):
                try:
                    self.api.remove_container(container, force=True, v=True)
                    return
                except docker.errors.APIError as error:
                    if error.status_code not in _GONE_OR_GOING:
                        raise
                    if error.status_code == 404:
                        return
                time.sleep(0.02)

    def last_events(self, container: str, since: float) -> dict[str, dict[str, str]]:
        """What befell a container that is ending, by action. It may be gone already."""
        filters = {"container": container, "event": ["oom", "kill", "die", "destroy"]}
        found: dict[str, dict[str, str]] = {}
        with self.calling("report events"):
            until = f"{time.time() + _END_SECONDS:.3f}"
            events = self.api.events(since=int(since), until=until, filters=filters, decode=True)
            with contextlib.closing(events):
                for event in events:
                    found[event["Action"]] = event["Actor"]["Attributes"]
                    if found.keys() & {"oom", "destroy"}:
                        break
        return found
