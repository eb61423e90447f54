"""Fetching a file or an archive, which gets its name only once it is whole."""

import gzip
import shutil
import socket
import sys
import tarfile
import tempfile
import zlib
from http.client import HTTPException
from pathlib import Path

import torch
from torchvision.datasets.utils import check_integrity

from support.console import say
from support.files import rename

TIMEOUT = 45  # seconds of silence from the server


def download(url: str, path: Path, sha256: str | None = None) -> None:
    say(f"Downloading {url} to {path}")
    path.parent.mkdir(parents=True, exist_ok=True)
    usual = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT)
    try:
        torch.hub.download_url_to_file(url, str(path), sha256, progress=sys.stderr.isatty())
    except (OSError, HTTPException, RuntimeError) as error:
        advice = f"Try again, or fetch it another way and save it as {path}."
        raise OSError(f"can't download {url} ({error}). {advice}") from error
    finally:
        socket.setdefaulttimeout(usual)


def fetch(folder: Path, url: str, md5: str | None) -> None:
    """Make `folder` from the archive that holds it, whatever interrupts us or runs beside us."""
    archive = folder.with_name(url.rpartition("/")[2])
    if ours := not archive.exists():
        download(url, archive)
    try:
        if not check_integrity(archive, md5):
            raise tarfile.TarError("wrong checksum")
        with tempfile.TemporaryDirectory(".part", folder.name, folder.parent) as scratch:
            unpack(archive, Path(scratch).resolve())
            rename(Path(scratch, folder.name), folder)
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        if not folder.is_dir():  # Otherwise another process got there first.
            damaged = isinstance(error, gzip.BadGzipFile) or not isinstance(error, OSError)
            advice = "Remove it" if damaged else "It has been kept. Fix that"
            raise OSError(f"can't unpack {archive} ({error}). {advice}, and try again.") from error
    if ours:
        archive.unlink(missing_ok=True)


def unpack(archive: Path, folder: Path) -> None:
    """Plain files only, and none outside `folder`. Not every Python's `extractall` ensures that."""
    with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
        for member in tar:
            target = (folder / member.name).resolve()
            if not target.is_relative_to(folder):
                raise tarfile.TarError(f"{member.name} would land outside the folder")
            if member.isfile() and (content := tar.extractfile(member)):
                target.parent.mkdir(parents=True, exist_ok=True)
                with open(target, "wb") as file:
                    shutil.copyfileobj(content, file)
        while stream.read(1 << 20):  # gzip checks its own sum only at the very end.
            pass
