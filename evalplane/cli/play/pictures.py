"""Loads an image within limits, and draws it with half blocks."""

import base64
import io
import os
import stat
import time
import urllib.request
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from PIL import Image, UnidentifiedImageError
from rich.color import Color
from rich.style import Style
from rich.text import Text

from evalplane.domain.text import size_text

MAX_BYTES, MAX_PIXELS, MAX_SECONDS = 10 << 20, 25_000_000, 10.0

_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
_KEPT_SIZE = (256, 256)


def is_inline(url: str) -> bool:
    return url[:5].lower() == "data:"


def load(url: str) -> tuple[Image.Image, tuple[int, int]]:
    """Returns a thumbnail and the original size. It blocks, and raises ValueError or OSError with the cause."""
    data = _read(url)
    if len(data) > MAX_BYTES:
        raise ValueError(f"over {size_text(MAX_BYTES)}")
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"over {MAX_PIXELS:,} pixels")
        small = image.convert("RGBA")
        small.thumbnail(_KEPT_SIZE)
        return Image.alpha_composite(Image.new("RGBA", small.size, "white"), small).convert("RGB"), image.size
    except (UnidentifiedImageError, Image.DecompressionBombError, SyntaxError):
        raise ValueError(f"not a {', '.join(_FORMATS[:-1])} or {_FORMATS[-1]} of a usable size") from None


def drawn(image: Image.Image, columns: int, max_rows: int) -> Text:
    """Each cell is two pixels, one above the other."""
    scale = min(1.0, columns / image.width, 2 * max_rows / image.height)
    width, rows = max(1, round(image.width * scale)), max(1, round(image.height * scale / 2))
    pixels = image.resize((width, 2 * rows), Image.Resampling.BOX).tobytes()

    def colour(x: int, y: int) -> Color:
        return Color.from_rgb(*pixels[3 * (y * width + x) :][:3])

    cells = (
        [("▀", Style(color=colour(x, 2 * row), bgcolor=colour(x, 2 * row + 1))) for x in range(width)]
        for row in range(rows)
    )
    return Text("\n", no_wrap=True).join(Text.assemble(*line) for line in cells)


def _read(url: str) -> bytes:
    if is_inline(url):
        head, _, body = url[: 4 * MAX_BYTES].partition(",")
        return base64.b64decode(body) if head.endswith(";base64") else unquote_to_bytes(body)
    parts = urlsplit(url)
    if parts.scheme in ("http", "https"):
        deadline, data = time.monotonic() + MAX_SECONDS, b""
        with urllib.request.urlopen(url, timeout=MAX_SECONDS) as response:
            while len(data) <= MAX_BYTES and (block := response.read1(1 << 18)):
                data += block
                if time.monotonic() > deadline:
                    raise TimeoutError
        return data
    if parts.scheme not in ("", "file"):
        raise ValueError("neither http nor a file")
    with open(os.open(unquote(parts.path) if parts.scheme else url, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise ValueError("not a regular file")
        return file.read(MAX_BYTES + 1)
