"""A picture of the screen, and whether it shows anything new."""

import io
import time

from PIL import Image, ImageChops

_MAX_PIXELS = 40_000_000  # An 8K screen has 33 million.
_NOISE = 16
_CARET_PIXELS = 24
_PREVIEW = (640, 400)


class BadFrame(Exception):
    pass


class Frame:
    def __init__(self, png: bytes, app: str) -> None:
        self.app = app
        self.taken_at = time.time()
        self._png = png
        try:
            with Image.open(io.BytesIO(png), formats=["PNG"]) as picture:
                if picture.width * picture.height > _MAX_PIXELS:
                    raise Image.DecompressionBombError
                self.grey = picture.convert("L")
        except Image.DecompressionBombError:
            raise BadFrame(f"A frame may have at most {_MAX_PIXELS:,} pixels.") from None
        except (OSError, SyntaxError, ValueError):
            raise BadFrame("A frame must be a whole PNG picture.") from None

    def differs_from(self, other: "Frame | None") -> bool:
        """A blinking caret is no difference."""
        if not other or (self.app, self.grey.size) != (other.app, other.grey.size):
            return True
        changed = ImageChops.difference(self.grey, other.grey).point(lambda level: 255 * (level > _NOISE))
        left, top, right, bottom = changed.getbbox() or (0, 0, 0, 0)
        return max(right - left, bottom - top) > _CARET_PIXELS

    def image_and_preview(self) -> tuple[bytes, bytes]:
        """Encoded afresh, since the sender compresses for speed."""
        picture = Image.open(io.BytesIO(self._png)).convert("RGB")
        image = encode(picture, "PNG")
        picture.thumbnail(_PREVIEW)
        return image, encode(picture, "JPEG")


def encode(picture: Image.Image, format: str) -> bytes:
    picture.save(buffer := io.BytesIO(), format)
    return buffer.getvalue()
