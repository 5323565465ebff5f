"""Reads a picture's text with Tesseract."""

import os
import shutil
import subprocess
import sys

from frames import encode
from PIL import Image

_SECONDS = 60
_MAX_CHARACTERS = 16_000
_LOW_DENSITY_PIXELS = 2560 * 1440


def require_tesseract() -> None:
    if not shutil.which("tesseract"):
        raise RuntimeError("Tesseract is missing. Add tesseract-ocr to the plugin entry's packages.apt.")


def read_text(grey: Image.Image) -> str:
    """Empty if that fails: the picture is still worth keeping."""
    if grey.width * grey.height <= _LOW_DENSITY_PIXELS:  # Its letters are too small for Tesseract.
        grey = grey.resize((2 * grey.width, 2 * grey.height))
    try:
        text = subprocess.check_output(
            ["tesseract", "stdin", "stdout", "--dpi", "192"],
            input=encode(grey, "PPM"),
            stderr=subprocess.DEVNULL,
            timeout=_SECONDS,
            # Its threads spin, which makes it far slower on a share of a processor.
            env={**os.environ, "OMP_THREAD_LIMIT": "1"},
        )
    except subprocess.SubprocessError as error:
        print(f"A capture has no text: {error}", file=sys.stderr)
        return ""
    lines = map(str.strip, text.decode(errors="replace").splitlines())
    return "\n".join(filter(None, lines))[:_MAX_CHARACTERS]
