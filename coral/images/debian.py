"""A Debian root file system from the host's mirror, for machines that reach no registry.

The host's apt checks signatures and resolves dependencies in a folder of its own, so no root is needed.
"""

from __future__ import annotations

import subprocess
import tarfile
from pathlib import Path
from typing import IO

from coral.bundled import IMAGES
from coral.errors import CoralError
from coral.janitor import temporary_folder
from coral.network.sources import debian_mirrors
from coral.progress import Progress

SUITE = "trixie"

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_SUITES = {"Debian": SUITE, "Debian-Security": f"{SUITE}-security"}
_LEFT_OUT = tuple(f"./usr/share/{name}/" for name in ("doc", "info", "locale", "man"))


def sources_list(mirrors: dict[str, str], options: str = "") -> str:
    return "".join(f"deb {options} {url} {_SUITES[label]} main\n" for label, url in mirrors.items())


def write_root_archive(archive: IO[bytes], progress: Progress) -> None:
    """Every package unpacked but not configured, with the packages themselves under /debs."""
    mirrors = debian_mirrors()
    if not mirrors or not Path(_KEYRING).exists():
        raise CoralError(
            "There is no base image: no registry answers, and this host's apt names no Debian mirror to "
            "build one from. Load any image with Python 3.10+, Git and Bash (`docker load`), and name it "
            "in CORAL_BASE_IMAGE."
        )
    with temporary_folder() as folder:
        packages = _download(folder, mirrors, progress)
        seen: set[str] = set()
        with tarfile.open(fileobj=archive, mode="w") as root:
            for package in packages:
                progress.detail(f"Unpacking {package.name}")
                _unpack(package, root, seen)
                root.add(package, f"./debs/{package.name}", filter=_owned_by_root)


def _download(folder: Path, mirrors: dict[str, str], progress: Progress) -> list[Path]:
    for name in ("lists/partial", "archives/partial", "none"):
        (folder / name).mkdir(parents=True)
    (folder / "status").touch()
    (folder / "sources.list").write_text(sources_list(mirrors, f"[signed-by={_KEYRING} target=Packages]"))
    # The host's proxies and logins apply, but not its hooks, which would act on the host.
    settings = subprocess.run(["apt-config", "dump", "Acquire"], capture_output=True, text=True).stdout
    places = {
        "State": folder,
        "State::status": folder / "status",
        "Cache": folder,
        "Etc::SourceList": folder / "sources.list",
        **dict.fromkeys(("Etc::SourceParts", "Etc::Parts", "Etc::PreferencesParts"), folder / "none"),
        **dict.fromkeys(("Etc::Main", "Etc::Preferences"), folder / "status"),
    }
    settings += "".join(f'Dir::{name} "{place}";\n' for name, place in places.items())
    (folder / "apt.conf").write_text(settings + 'APT::Sandbox::User "root";\nAcquire::Retries "3";\n')
    wanted = (IMAGES / "debian-packages.txt").read_text().split()
    install = ["install", "--yes", "--download-only", "--no-install-recommends", *wanted]
    for arguments in (["update", "--error-on=any"], install):
        command = ["env", f"APT_CONFIG={folder}/apt.conf", "apt-get", "-q", *arguments]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as apt:
            lines = []
            for line in apt.stdout or ():
                lines.append(line)
                progress.detail(line)
        if apt.returncode:
            raise CoralError(f"apt could not fetch Debian {SUITE} for the base image:\n{''.join(lines[-8:])}")
    # base-files holds the links /bin and /lib, which must come before anything is placed there.
    return sorted(folder.glob("archives/*.deb"), key=lambda path: not path.name.startswith("base-files_"))


def _unpack(package: Path, root: tarfile.TarFile, seen: set[str]) -> None:
    command = ["dpkg-deb", "--fsys-tarfile", str(package)]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE) as dpkg,
        tarfile.open(fileobj=dpkg.stdout, mode="r|") as tar,
    ):
        for member in tar:
            if member.name not in seen and (member.isdir() or not member.name.startswith(_LEFT_OUT)):
                seen.add(member.name)
                root.addfile(member, tar.extractfile(member) if member.isreg() else None)


def _owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = "root"
    return member
