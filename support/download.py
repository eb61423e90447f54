"""Fetching a file, which gets its name only once it is whole and its checksum is right."""

import hashlib
from http.client import HTTPException
from pathlib import Path
from urllib.request import Request, urlopen

from support.console import progress, say
from support.files import atomic

TIMEOUT = 45  # seconds of silence from the server


def download(url: str, path: Path, algorithm: str, checksum: str | None) -> None:
    say(f"Downloading {url} to {path}")
    with atomic(path) as file:
        try:
            with urlopen(Request(url, headers={"User-Agent": "svdvit"}), timeout=TIMEOUT) as reply:
                digest = hashlib.new(algorithm, usedforsecurity=False)
                with progress(None, path.name, reply.length, unit="B", unit_scale=True) as bar:
                    while chunk := reply.read(1 << 20):
                        file.write(chunk)
                        digest.update(chunk)
                        bar.update(len(chunk))
                if reply.length:  # The bytes that were promised and never came.
                    raise OSError("the reply was cut short")
            if checksum not in (None, digest.hexdigest()):
                raise OSError("it has the wrong checksum")
        except (OSError, HTTPException) as error:
            raise OSError(
                f"can't download {url} ({error}). Try again, or fetch it another way and save it "
                f"as {path}."
            ) from error
