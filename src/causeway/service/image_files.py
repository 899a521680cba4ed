"""From an image as a caller gives it to pixels, within the operator's limits."""

import base64
import binascii
import http.client
import io
import time
import urllib.request
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from PIL import Image, ImageOps

from causeway.base.errors import RequestError, brief, first_line
from causeway.base.machine import format_bytes
from causeway.base.options import Options

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_FETCH_SECONDS = 15
_SOURCES = "a data URL, base64, or a URL of a host that the image_hosts option names"


def read(source: Any, name: str, options: Options) -> bytes | Image.Image:
    """Only a `Path`, which no JSON body can hold, is looked for among this machine's files."""
    most = int(options.max_image_bytes)
    if isinstance(source, Image.Image):
        return source
    try:
        if isinstance(source, Path):
            with source.open("rb") as file:
                source = file.read(most + 1)
        elif isinstance(source, str) and source[:8].lower().startswith(("http://", "https://")):
            source = _fetch(source, name, options)
        elif isinstance(source, str):
            encoded = source.partition(",")[2] if source.startswith("data:") else source
            source = base64.b64decode(b"".join(encoded.encode().split()), validate=True)
    except RequestError:
        raise
    except (binascii.Error, UnicodeError):
        raise RequestError(f"{name} must be {_SOURCES}, got {brief(source)}", name) from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise RequestError(f"{name} cannot be read ({first_line(error)}): check it", name) from None
    if not isinstance(source, bytes):
        raise RequestError(f"{name} must be {_SOURCES}, got {brief(source)}", name)
    if len(source) > most:
        raise RequestError(
            f"{name} is over {format_bytes(most)} (max_image_bytes): shrink it", name
        )
    return source


def _fetch(url: str, name: str, options: Options) -> bytes:
    def check(url: str) -> None:
        parts = urlsplit(url)
        hosts = [host.lower() for host in options.image_hosts]
        if parts.scheme not in ("http", "https") or parts.netloc.lower() not in hosts:
            raise RequestError(
                f"{name} is at {brief(parts.netloc)}, which the image_hosts option does not name: "
                "send the image as a data URL",
                name,
            )

    class Redirects(urllib.request.HTTPRedirectHandler):
        def redirect_request(self, *arguments: Any, **named: Any) -> Any:
            check(arguments[-1])
            arguments[1].close()  # or its body, of any size, would be read
            return super().redirect_request(*arguments, **named)

    check(url)
    deadline, data = time.monotonic() + _FETCH_SECONDS, bytearray()
    with urllib.request.build_opener(Redirects).open(url, timeout=_FETCH_SECONDS) as reply:
        while len(data) <= options.max_image_bytes and (piece := reply.read1(2**16)):
            data += piece
            if time.monotonic() > deadline:
                raise TimeoutError(f"it takes over {_FETCH_SECONDS} seconds")
    return bytes(data)


def decode(file: bytes | Image.Image, name: str, options: Options) -> Image.Image:
    """Return it upright and in 8 bits. Its colours and transparency are left to the processor."""
    try:
        image = Image.open(io.BytesIO(file), formats=_FORMATS) if isinstance(file, bytes) else file
        if image.width * image.height > options.max_image_pixels:
            raise Image.DecompressionBombError
        image = ImageOps.exif_transpose(image)
        image.load()
    except Image.DecompressionBombError:
        most = options.max_image_pixels
        message = f"{name} has over {most} pixels (max_image_pixels): scale it down"
        raise RequestError(message, name) from None
    except Exception:  # Pillow's decoders raise many kinds
        message = f"{name} is damaged, or is not one of {', '.join(_FORMATS)}: save it again"
        raise RequestError(message, name) from None
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to white
        return Image.fromarray((np.asarray(image).clip(0, 65_535) >> 8).astype(np.uint8))
    return image
