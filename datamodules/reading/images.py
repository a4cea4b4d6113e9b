"""Reads a row's image from beside its data file, or from the web if asked, and keeps images in the cache."""

import os
import re
import time
import uuid
from collections.abc import Callable
from typing import Any

import xxhash

from lit_rl.datamodules.serving.store import writing_cache
from lit_rl.errors import UsageError, naming, require
from lit_rl.text.pictures import Picture, is_address, unwrapped

FETCH_SECONDS, FETCH_BYTES = 30.0, 2**26  # for one image


def read_image(source: Any, origin: str, max_pixels: int, fetches: bool) -> Picture:
    """An address is fetched once, so that every pass, every rank and a resumed run see the same image."""
    if not (fetches and is_address(address := unwrapped(source))):
        file = re.fullmatch(r"(?s)(.*), (?:line|row) \d+", origin)
        return Picture.read(source, os.path.dirname(file[1]) if file else None, max_pixels)

    def download() -> bytes:
        data = _download(address)
        _ = Picture.read(data, max_pixels=max_pixels).size  # An error page must not be kept.
        return data

    with naming(address[:200]):
        path = _cached(f"web-{xxhash.xxh3_128_hexdigest(ascii(address).encode())}", download)
        return Picture.read(path, max_pixels=max_pixels)


def move_to_cache(picture: Picture) -> None:
    picture.stored = _cached(f"{picture.id:x}", picture.encoded)


def _cached(name: str, make: Callable[[], bytes]) -> str:
    """The path of a file in the cache. It is whole once it has its name, so ranks need no lock."""
    with writing_cache() as root:
        path = root.absolute() / "images" / name[-2:] / name
        if not path.exists():
            data = make()
            path.parent.mkdir(parents=True, exist_ok=True)
            (unfinished := path.with_suffix(f".{uuid.uuid4().hex}")).write_bytes(data)
            unfinished.replace(path)
    return str(path)


def _download(address: str) -> bytes:
    import httpx2

    data, deadline = bytearray(), time.monotonic() + FETCH_SECONDS
    try:
        with httpx2.stream("GET", address, follow_redirects=True, timeout=FETCH_SECONDS) as response:
            require(response.is_success, f"The server answered {response.status_code}. Mend the address.")
            for chunk in response.iter_bytes():
                data += chunk
                require(
                    len(data) <= FETCH_BYTES and time.monotonic() < deadline,
                    f"The image has over {FETCH_BYTES:,} bytes, or takes over {FETCH_SECONDS:g} s. Give it as a file.",
                )
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise UsageError(f"The image cannot be fetched ({type(error).__name__}: {error}). Mend the address.") from None
    return bytes(data)
