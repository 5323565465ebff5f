"""Starts one of coral's programs in a container.

A fresh container pays for every file and folder that it opens. So the modules that a program imports are
gathered in one file when the image is built.
"""

from __future__ import annotations

import gc
import marshal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec, SourceFileLoader
    from types import CodeType
else:
    ModuleSpec, SourceFileLoader = type(__spec__), type(__loader__)  # With no import.

_FOLDER = "/opt/coral/gathered"
# Each with what it imports once it runs. Only a program that loads nobody else's code may name any,
# since they would hide that code's modules of the same names.
_PROGRAMS = {
    "supervisor": ("agent.service", "agent.commands", "agent.swarm_commands", "grading.mirror"),
    "grading.worker": (),
    "grading.call_worker": (),
    "builtin.turn": (),
}
_modules: dict[str, tuple[str, list[str] | None, bytes]] = {}
"""By name: its file, its folders if it is a package, and its code."""


class _Gathered(SourceFileLoader):
    @classmethod
    def find_spec(cls, name: str, *_: object) -> ModuleSpec | None:
        if name not in _modules:
            return None
        file, folders, _code = _modules[name]
        spec = ModuleSpec(name, cls(name, file), origin=file)
        spec.submodule_search_locations, spec.has_location = folders, True
        return spec

    def get_code(self, name: str) -> CodeType | None:
        return marshal.loads(_modules.pop(name)[2]) if name in _modules else super().get_code(name)


def run(program: str) -> None:
    gc.disable()
    try:
        with open(f"{_FOLDER}/{program}", "rb") as file:
            if file.readline() == _this_python():  # A task may bring its own.
                _modules.update(marshal.loads(file.read()))
                sys.meta_path.insert(0, _Gathered)
    except FileNotFoundError:
        pass
    __import__(name := f"coral.sandbox.{program}")
    gc.freeze()
    gc.enable()
    sys.modules[name].main()


def gather() -> None:
    """Each program in a process of its own, which has imported nothing else."""
    import os

    os.makedirs(_FOLDER, exist_ok=True)
    for program, later in _PROGRAMS.items():
        if not os.fork():
            for name in (program, *later):
                __import__(f"coral.sandbox.{name}")
            _write(f"{_FOLDER}/{program}")
            os._exit(0)
        if os.wait()[1]:
            sys.exit(1)


def _write(path: str) -> None:
    found = {
        name: (spec.origin, spec.submodule_search_locations, marshal.dumps(spec.loader.get_code(name)))
        for name, module in list(sys.modules.items())
        if (spec := getattr(module, "__spec__", None))
        and spec.name == name
        and isinstance(spec.loader, SourceFileLoader)
    }
    with open(path, "wb") as file:
        file.write(_this_python() + marshal.dumps(found))


def _this_python() -> bytes:
    return f"{sys.base_prefix!a} {sys.version!a}\n".encode()
