"""Reads the images of messages, from wherever they are, into upright RGB pictures."""

import base64
import io
import os
import time
import warnings
from typing import Any, NamedTuple

import numpy as np
import xxhash
from PIL import Image, ImageOps, UnidentifiedImageError

from .history import Message, image_name, image_parts, image_sources

MOST_PIXELS = 64_000_000
_MOST_DOWNLOAD_BYTES = 256 * 2**20
_DOWNLOAD_SECONDS = 60
_URLS = ("http://", "https://")


class Label(NamedTuple):
    name: str  # for messages
    digest: str  # of its size and pixels


def label_of(picture: Any) -> Label:
    """Of one that `read_picture` gave."""
    return picture._lowbit_label  # type: ignore[no-any-return]


def _download(url: str) -> bytes:
    import httpx

    content, deadline = bytearray(), time.monotonic() + _DOWNLOAD_SECONDS
    with httpx.stream("GET", url, follow_redirects=True, timeout=_DOWNLOAD_SECONDS / 4) as response:
        if not response.is_success:
            raise ValueError(f"the server answered {response.status_code}")
        for piece in response.iter_bytes():
            content += piece
            if len(content) > _MOST_DOWNLOAD_BYTES or time.monotonic() > deadline:
                raise ValueError(
                    f"a download may take {_MOST_DOWNLOAD_BYTES >> 20} MiB and "
                    f"{_DOWNLOAD_SECONDS} seconds"
                )
    return bytes(content)


def _open(source: Any, formats: list[str] | None = None) -> Image.Image:
    """Reads only the header. transformers' loader takes the same sources, but decodes at once."""
    if isinstance(source, bytes):
        return Image.open(io.BytesIO(source), formats=formats)
    if not isinstance(source, str | os.PathLike):
        raise ValueError("it is not a PIL image, a path, a URL or base64")
    text = os.fspath(source)
    if text.startswith(_URLS):
        return _open(_download(text))
    if os.path.isfile(path := os.path.expanduser(text)):
        return Image.open(path)
    is_data = text.startswith("data:")
    try:
        return _open(base64.b64decode(text.partition(",")[2] if is_data else text))
    except (ValueError, UnidentifiedImageError):
        raise ValueError(
            "it holds no image"
            if is_data
            else "there is no such file, nor is it an image in base64"
        ) from None


def _upright_rgb(image: Image.Image) -> Image.Image:
    if not 0 < image.width * image.height <= MOST_PIXELS:
        raise ValueError(
            f"it has {image.width} x {image.height} pixels, and an image may have from 1 to "
            f"{MOST_PIXELS:,}"
        )
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    picture = image.convert("RGB")
    picture.info = {}
    return picture


def _decoded(source: Any, formats: list[str] | None) -> Image.Image:
    if isinstance(source, Image.Image):
        return _upright_rgb(source)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our limit is lower
            opened = _open(source, formats)
    except Image.DecompressionBombError:
        raise ValueError(f"it has more than the {MOST_PIXELS:,} pixels of the limit") from None
    except UnidentifiedImageError:
        raise ValueError("it is in no image format that Pillow knows") from None
    with opened:
        return _upright_rgb(opened)


def read_picture(source: Any, formats: list[str] | None = None) -> Image.Image:
    """Later changes to the source do not reach it. Bytes must be in one of `formats`."""
    if hasattr(source, "_lowbit_label"):
        picture, name = source, label_of(source).name
    else:
        name = image_name(source)
        try:
            picture = _decoded(source, formats)
        except Exception as error:  # a damaged file can make Pillow's decoders raise anything
            raise ValueError(
                f"The image {name} cannot be read: {str(error).rstrip('.') or repr(error)}. Send "
                "another one, or a smaller PNG or JPEG of it."
            ) from None
    # Anew each time, since a picture in a history may have been drawn on.
    digest = xxhash.xxh3_128(repr(picture.size).encode())
    digest.update(picture.tobytes())
    vars(picture)["_lowbit_label"] = Label(name, digest.hexdigest())
    return picture


def read_pictures(messages: list[Message]) -> None:
    """Makes each image part {"type": "image", "image": picture}, so that none is fetched twice."""
    for index, part in image_parts(messages):
        sources = image_sources(part)
        if len(sources) != 1:
            raise ValueError(
                f'history[{index}] has an image part with {len(sources)} of the keys "image", '
                '"url", "path" and "base64". Give exactly one.'
            )
        [(key, source)] = sources.items()
        picture = read_picture(source)
        del part[key]
        part.update(type="image", image=picture)
