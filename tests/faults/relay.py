"""A socket in front of the Docker engine's, which can be cut and mended."""

import contextlib
import socket
import threading

from coral.engine.client import Engine
from coral.sandbox.channel import start_thread


class EngineRelay:
    def __init__(self, path):
        self.env = {"DOCKER_HOST": f"unix://{path}"}
        with contextlib.closing(Engine()) as engine:
            self._engine = engine.endpoint.removeprefix("unix://")
        self._open, self._is_cut, self._lock = set(), False, threading.Lock()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        self._listener.listen(128)
        start_thread(self._accept)

    def cut(self):
        with self._lock:
            self._is_cut = True
            for end in self._open:
                _shut(end, socket.SHUT_RDWR)

    def mend(self):
        self._is_cut = False

    def close(self):
        self.cut()
        _shut(self._listener, socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                start_thread(self._serve, self._listener.accept()[0])

    def _serve(self, near):
        with near, socket.socket(socket.AF_UNIX) as far:
            with self._lock:
                if self._is_cut:
                    return
                far.connect(self._engine)
                self._open |= {near, far}
            requests = start_thread(_copy, near, far, socket.SHUT_WR)
            _copy(far, near, socket.SHUT_RDWR)
            requests.join()
            with self._lock:
                self._open -= {near, far}


def _copy(source, target, ending):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
    _shut(target, ending)


def _shut(end, how):
    with contextlib.suppress(OSError):
        end.shutdown(how)
