"""The operator's package sources, read from the host's own pip and apt configuration."""

from __future__ import annotations

import contextlib
import json
import netrc
import os
import re
import shutil
import ssl
import subprocess
import sys
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from coral.errors import CoralError
from coral.network.policy import Route
from coral.network.proxy import basic_authorization

# Only pip knows how its files, variables and defaults combine.
_ASK_PIP = """
import json
from pip._internal.commands import create_command
from pip._vendor import certifi
options, _ = create_command("install").parse_args([])
indexes = [options.index_url, *options.extra_index_urls]
print(json.dumps([indexes, options.cert, certifi.where(), options.proxy]))
"""


@dataclass
class Sources:
    routes: list[Route] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    """For a set-up step's environment. They hold no secret."""
    certificates: bytes = b""

    def add(self, url: str, proxy: str | None = None) -> str:
        """Allows the URL's host, and returns the URL that a sandbox should use for it."""
        parts = urlsplit(url)
        host = parts.hostname or ""
        port = parts.port or (443 if parts.scheme == "https" else 80)
        if not proxy and not urllib.request.proxy_bypass(host):
            proxy = urllib.request.getproxies().get(parts.scheme)
        login = _login_for(url)
        self.routes.append(Route(host, (port,), True, login, bool(login) and parts.scheme == "https", proxy))
        return parts._replace(scheme="http", netloc=f"{host}:{port}").geturl() if login else url


def python_sources() -> Sources:
    asked = subprocess.run([sys.executable, "-P", "-c", _ASK_PIP], capture_output=True, text=True, cwd="/")
    if asked.returncode:
        raise CoralError(f"pip cannot read its configuration: {(asked.stdout + asked.stderr).strip()[-500:]}")
    indexes, certificate, bundled, proxy = json.loads(asked.stdout)
    indexes = [index for index in indexes if index.startswith(("http://", "https://"))]
    if not indexes:
        raise CoralError(
            "pip's index-url is not an HTTP address, so a sandbox cannot install packages from it."
        )
    bundles = {
        bundled,
        certificate,
        os.environ.get("REQUESTS_CA_BUNDLE"),
        ssl.get_default_verify_paths().cafile,
    }
    files = sorted(Path(name) for name in bundles if name and os.path.isfile(name))
    # A bundle can hold a client's private key as well, which must not go along.
    pattern = rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----"
    certificates = dict.fromkeys(found for file in files for found in re.findall(pattern, file.read_bytes()))
    sources = Sources(certificates=b"\n".join(certificates) + b"\n")
    first, *others = plain = [sources.add(index, proxy) for index in indexes]
    for index in indexes:
        for origin in _file_origins(index, sources.certificates):
            sources.add(origin, proxy)
    insecure = " ".join(urlsplit(url).netloc for url in plain if url.startswith("http://"))
    sources.variables = {
        "PIP_INDEX_URL": first,
        "UV_DEFAULT_INDEX": first,
        **(dict.fromkeys(("PIP_EXTRA_INDEX_URL", "UV_INDEX"), " ".join(others)) if others else {}),
        **({"PIP_TRUSTED_HOST": insecure} if insecure else {}),
    }
    return sources


def debian_mirrors() -> dict[str, str]:
    """The host's mirrors by label: `Debian` and, if it has one, `Debian-Security`."""
    if not shutil.which("apt-get"):
        return {}
    mirrors: dict[str, str] = {}
    # Without downloaded lists apt knows no labels, and a mirror is told by the name of its folder.
    listing = [
        "apt-get",
        "indextargets",
        "--no-release-info",
        "--format",
        "$(REPO_URI) $(RELEASE) $(COMPONENT)",
    ]
    for line in subprocess.run(listing, capture_output=True, text=True).stdout.splitlines():
        match = re.fullmatch(
            r"(https?://\S+) (?:bullseye|bookworm|trixie|forky|sid|\w*stable|testing)(-security)? main", line
        )
        if match and "debian" in urlsplit(match[1]).path:
            mirrors.setdefault("Debian-Security" if match[2] else "Debian", match[1])
    return mirrors if "Debian" in mirrors else {}


def conda_forge() -> str | None:
    """The host's mirror of it, if it names one."""
    alias = os.environ.get("CONDA_CHANNEL_ALIAS") or _configured(".condarc", "channel_alias:")
    return alias and f"{alias.rstrip('/')}/conda-forge"


def npm_registry() -> str | None:
    named = os.environ.get("npm_config_registry") or os.environ.get("NPM_CONFIG_REGISTRY")  # noqa: SIM112
    return named or _configured(".npmrc", r"registry\s*=")


def _configured(file: str, key: str) -> str | None:
    path = Path.home() / file
    text = path.read_text("utf-8-sig", "replace") if path.is_file() else ""
    return next(iter(re.findall(rf"""(?m)^{key}\s*["']?(https?://[^\s"']+)""", text)), None)


def apt_proxy(url: str) -> str | None:
    if not shutil.which("apt-config"):
        return None
    query = ["apt-config", "dump", "--format", "%v", "--no-empty", f"Acquire::{urlsplit(url).scheme}::Proxy"]
    value = subprocess.run(query, capture_output=True, text=True).stdout
    return value if value.startswith("http://") else None


def _login_for(url: str) -> str | None:
    parts = urlsplit(url)
    if parts.username is not None:
        return basic_authorization(unquote(parts.username), unquote(parts.password or ""))
    with contextlib.suppress(OSError, netrc.NetrcParseError):
        if entry := netrc.netrc(os.environ.get("NETRC")).hosts.get(parts.hostname or ""):
            return basic_authorization(entry[0], entry[2] or "")
    return None


def _file_origins(index: str, certificates: bytes) -> set[str]:
    """An index often keeps its files on another host, which only its pages name."""
    parts = urlsplit(index)
    request = urllib.request.Request(
        f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}/pip/"
    )
    if login := _login_for(index):
        request.add_unredirected_header("Authorization", login)
    context = ssl.create_default_context(cadata=certificates.decode())
    with contextlib.suppress(OSError), urllib.request.urlopen(request, timeout=30, context=context) as page:
        return set(
            re.findall(r"""href=["'](https?://[\w.:-]+)/""", page.read(4 * 1024**2).decode(errors="replace"))
        )
    return set()
