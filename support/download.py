"""Downloading a file or an archive. A download that was cut goes on from where it stopped."""

import gzip
import shutil
import tarfile
import tempfile
import zlib
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from tqdm import tqdm

from support.console import say
from support.errors import InputError
from support.files import hash_file, locked, rename

TIMEOUT = 45  # seconds of silence from the server
Checksum = tuple[str, str]  # an algorithm's name, and the digest that the whole file has


def download(url: str, path: Path, checksum: Checksum | None = None, if_changed: str = "") -> None:
    """The bytes collect in a .part file, which is renamed once it is whole. `if_changed` says how
    to go on if the server now has another file than the one that we know."""
    part = path.with_name(path.name + ".part")
    with locked(path.with_name(f".{path.name}.lock"), wait=True):
        if path.exists():  # Another process downloaded it while we waited.
            return
        say(f"Downloading {url} to {path}")
        try:
            complete = append_the_rest(url, part)
            if checksum and hash_file(part, checksum[0]) != checksum[1]:
                if complete:  # More bytes can't mend it, so the next try starts again.
                    part.unlink()
                    raise InputError(
                        f"{url} has the wrong checksum: it was damaged on the way, or has changed "
                        f"on the server. Try once more. To use a changed file, {if_changed}."
                    )
                raise OSError("its checksum is wrong")
        except (OSError, HTTPException) as error:
            kept = part.stat().st_size if part.exists() else 0
            again = f"go on from the {kept:,} bytes that we have" if kept else "try once more"
            raise OSError(
                f"can't download {url} ({error}). Run the command again to {again}, or fetch it "
                f"another way and save it as {path}."
            ) from error
        rename(part, path)


def append_the_rest(url: str, part: Path) -> bool:
    """Make one request for what `part` lacks. Return whether the server said that this is all."""
    have = part.stat().st_size if part.exists() else 0
    headers = {"User-Agent": "svdvit"} | ({"Range": f"bytes={have}-"} if have else {})
    try:
        response = urlopen(Request(url, headers=headers), timeout=TIMEOUT)
    except HTTPError as error:
        if error.code == 416:  # The range starts at the end of the file, so nothing is missing.
            return True
        raise
    # A server that ignores the range sends the whole file, and then we skip the bytes that we have.
    position = have if response.status == 206 else 0
    total = None if response.length is None else position + response.length
    if total is not None and total < have:  # It may be a page that says that the site is down.
        raise OSError(f"the server sent only {total:,} bytes; if that is right, remove {part}")
    bar = tqdm(total=total, initial=position, unit="B", unit_scale=True, leave=False, disable=None)
    with response, bar, open(part, "ab") as file:
        while chunk := response.read1(1 << 20):
            file.write(chunk[max(0, have - position) :])
            position += len(chunk)
            bar.update(len(chunk))
    if total is not None and position < total:
        raise OSError("the connection was cut")
    return total is not None


def fetch(folder: Path, url: str, md5: str | None) -> None:
    """Make `folder` from the archive that holds it. The folder gets its name once it is whole."""
    archive = folder.with_name(url.rpartition("/")[2])
    with locked(folder.with_name(f".{folder.name}.lock"), wait=True):
        if folder.is_dir():  # Another process made it while we waited.
            return
        if downloaded := not archive.exists():
            download(url, archive, ("md5", md5) if md5 else None, f"unpack it as {folder}")
        try:
            if md5 and not downloaded and hash_file(archive, "md5") != md5:
                raise tarfile.TarError("wrong checksum")
            with tempfile.TemporaryDirectory(".part", folder.name, folder.parent) as scratch:
                unpack(archive, Path(scratch).resolve())
                rename(Path(scratch, folder.name), folder)
        except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
            damaged = isinstance(error, gzip.BadGzipFile) or not isinstance(error, OSError)
            advice = "Remove it" if damaged else "It has been kept. Fix that"
            if downloaded and isinstance(error, EOFError):  # With no md5, a cut shows only now.
                rename(archive, archive.with_name(archive.name + ".part"))
                raise OSError(f"the download of {url} was cut. Run the command again.") from error
            raise OSError(f"can't unpack {archive} ({error}). {advice}, and try again.") from error
        if downloaded:
            archive.unlink()


def unpack(archive: Path, folder: Path) -> None:
    """Extract only plain files, all inside `folder`. An older `extractall` can't ensure that."""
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
