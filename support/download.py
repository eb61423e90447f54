"""Fetching a file, which gets its name only once it is whole and its checksum is right."""

import hashlib
import time
from email.utils import mktime_tz, parsedate_tz
from http.client import HTTPException
from pathlib import Path
from typing import BinaryIO
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

from support.console import progress, say
from support.files import atomic

TIMEOUT = 45  # seconds of silence from the server
TRIES = 5
LONGEST_WAIT = 300  # seconds


def download(url: str, path: Path, algorithm: str, checksum: str | None) -> None:
    say(f"Downloading {url} to {path}")
    failure = f"can't download {url}"
    advice = f"Try again, or fetch it another way and save it as {path}."
    with atomic(path) as file:
        for attempt in range(1, TRIES + 1):
            try:
                fetch_rest(url, file, path.name)
                break
            except (OSError, HTTPException) as error:
                wait = patience(error, attempt, begun=file.tell() > 0)
                if wait is None or wait > LONGEST_WAIT or attempt == TRIES:
                    raise OSError(f"{failure} ({error}). {advice}") from error
                say(f"The download stopped ({error}). Trying again in {wait:.0f} s.")
                time.sleep(wait)
        file.seek(0)
        digest = hashlib.new(algorithm, usedforsecurity=False)
        while chunk := file.read(1 << 20):
            digest.update(chunk)
        if checksum not in (None, digest.hexdigest()):
            raise OSError(f"{failure} (it has the wrong checksum). {advice}")


def fetch_rest(url: str, file: BinaryIO, title: str) -> None:
    """Go on from the end of `file`, or start again if the server doesn't take a range."""
    headers = {"User-Agent": "svdvit"} | ({"Range": f"bytes={file.tell()}-"} if file.tell() else {})
    with urlopen(Request(url, headers=headers), timeout=TIMEOUT) as reply:
        if reply.status != 206:
            file.truncate(file.seek(0))
        with progress(None, title, reply.length, unit="B", unit_scale=True) as bar:
            while chunk := reply.read1(1 << 20):
                bar.update(file.write(chunk))
        if reply.length:  # The bytes that were promised and never came.
            raise OSError("the reply was cut short")


def patience(error: Exception, attempt: int, begun: bool) -> float | None:
    """The seconds to wait before another try, or None if that wouldn't help."""
    if not isinstance(error, HTTPError):  # A server that was never reached: there is no network.
        return None if isinstance(error, URLError) and not begun else 2**attempt
    if error.code != 429 and error.code < 500:
        return None
    asked = error.headers.get("Retry-After", "").strip()
    if date := parsedate_tz(asked):
        return max(0, mktime_tz(date) - time.time())
    return int(asked) if asked.isdecimal() else 2**attempt
