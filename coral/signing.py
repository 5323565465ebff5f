"""Ed25519 signatures, by the key in the operator's config folder."""

from __future__ import annotations

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

import platformdirs
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from coral.durable import write_once
from coral.errors import CoralError
from coral.text import one_line

_PREFIX = "ed25519:"


def key_file() -> Path:
    return platformdirs.user_config_path("coral") / "signing-key.pem"


def own_key(*, make: bool = True) -> str | None:
    """The operator's public key."""
    return _text_of(_private_key().public_key()) if make or key_file().exists() else None


def sign(statement: dict[str, Any]) -> bytes:
    """The statement as JSON, with `key` and `signature`. The signature covers all but itself."""
    key = _private_key()
    signed = {**statement, "key": _text_of(key.public_key())}
    return json.dumps({**signed, "signature": key.sign(_message(signed)).hex()}, indent=2).encode() + b"\n"


def read_signed(data: bytes) -> dict[str, Any] | None:
    """None unless its signature is that of the key which it names."""
    with contextlib.suppress(
        InvalidSignature, ValueError, LookupError, TypeError, AttributeError, RecursionError
    ):
        signed: dict[str, Any] = json.loads(data)
        signature = bytes.fromhex(signed.pop("signature"))
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(signed["key"].removeprefix(_PREFIX)))
        key.verify(signature, _message(signed))
        return {**signed, "key": _text_of(key)}
    return None


def parse_key(given: str) -> str:
    """A public key as `coral key` prints it, or a file that holds one."""
    text = Path(given).read_text("utf-8-sig", "replace") if os.path.isfile(given) else given
    if not (found := re.fullmatch(f"(?:{_PREFIX})?([0-9a-f]{{64}})", text.strip().lower())):
        raise CoralError(
            f"{one_line(given)} is not a public key, or a file with one. `coral key` prints yours."
        )
    return _PREFIX + found[1]


def _message(signed: dict[str, Any]) -> bytes:
    return json.dumps(signed, sort_keys=True, separators=(",", ":")).encode()


def _text_of(key: Ed25519PublicKey) -> str:
    return _PREFIX + key.public_bytes_raw().hex()


def _private_key() -> Ed25519PrivateKey:
    if not (path := key_file()).exists():
        _make_key(path)
    with contextlib.suppress(ValueError, TypeError):
        if isinstance(key := serialization.load_pem_private_key(path.read_bytes(), None), Ed25519PrivateKey):
            return key
    raise CoralError(
        f"{path} is not an Ed25519 key in PEM with no password. Move it, and coral makes a new one."
    )


def _make_key(path: Path) -> None:
    formats = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    write_once(path, Ed25519PrivateKey.generate().private_bytes(*formats))
