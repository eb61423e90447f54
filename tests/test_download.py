"""Downloads from a server on loopback that cuts, stalls, and ignores `Range`."""

import hashlib
import random
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from support import download

CONTENT = random.Random(0).randbytes(10_000)
CHECKSUM = "sha256", hashlib.sha256(CONTENT).hexdigest()


@contextmanager
def serving(*limits, stall=False, ranges=True, length=True, content=CONTENT):
    """Yields an address, and a list of the bytes that it sent. Reply i stops after `limits[i]`."""
    sent, done = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) * ranges
            if self.path != "/file" or start >= len(content):
                return self.send_error(416 if start else 404)
            self.send_response(206 if start else 200)
            if length:
                self.send_header("Content-Length", str(len(content) - start))
            self.end_headers()
            body = content[start:][: limits[len(sent)] if len(sent) < len(limits) else None]
            sent.append(len(body))
            self.wfile.write(body)
            done.wait(10 if stall and len(sent) <= len(limits) else 0)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/file", sent
        finally:
            done.set()
            server.shutdown()


def attempt(url):
    with pytest.raises((OSError, ValueError), match=url):
        download.download(url, Path("file"), CHECKSUM)
    assert not Path("file").exists()


@pytest.mark.parametrize("how", [{}, {"stall": True}, {"length": False}])
def test_a_download_goes_on_from_where_it_stopped(how, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT", 0.5)
    with serving(3000, 4000, **how) as (url, sent):
        attempt(url)
        attempt(url)
        download.download(url, Path("file"), CHECKSUM)
    assert Path("file").read_bytes() == CONTENT and sent == [3000, 4000, 3000]
    assert not Path("file.part").exists()


def test_a_server_that_ignores_the_range_costs_none_of_our_bytes():
    with serving(6000, 1000, ranges=False) as (url, _):
        attempt(url)
        attempt(url)
        assert Path("file.part").read_bytes() == CONTENT[:6000]
        download.download(url, Path("file"), CHECKSUM)
    assert Path("file").read_bytes() == CONTENT


def test_a_part_that_is_already_whole_only_gets_its_name():
    Path("file.part").write_bytes(CONTENT)
    with serving() as (url, sent):
        download.download(url, Path("file"), CHECKSUM)
    assert Path("file").read_bytes() == CONTENT and sent == []


@pytest.mark.parametrize("size", [500, 10_000, 20_000])
def test_a_damaged_part_is_never_used_and_blocks_no_later_try(size):
    Path("file.part").write_bytes(bytes(size))
    with serving() as (url, _):
        attempt(url)
        download.download(url, Path("file"), CHECKSUM)
    assert Path("file").read_bytes() == CONTENT


def test_a_cut_is_noticed_without_a_checksum():
    with serving(3000) as (url, _), pytest.raises(OSError):
        download.download(url, Path("file"))
    assert not Path("file").exists()


def test_a_wrong_address_is_an_error():
    with serving() as (url, _):
        attempt(url + "s")


def test_a_page_about_maintenance_costs_none_of_our_bytes():
    Path("file.part").write_bytes(CONTENT[:9000])
    with serving(ranges=False, content=b"Back soon.") as (url, _):
        attempt(url)
    assert Path("file.part").read_bytes() == CONTENT[:9000]
