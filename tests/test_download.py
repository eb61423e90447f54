import hashlib
import socketserver
import threading
import time
from contextlib import contextmanager
from email.utils import formatdate
from pathlib import Path

import pytest

from support import download

OK = b"HTTP/1.1 200 OK\r\n"


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    monkeypatch.setattr(time, "sleep", (seconds := []).append)
    return seconds


@contextmanager
def replying(*replies, stall=False):
    """A loopback server that sends each reply in turn, the last one ever after, and then hangs up
    or falls silent. It gives its address, and the list of its requests."""
    done, requests = threading.Event(), []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            requests.append(self.request.recv(4096))
            self.request.sendall(replies[min(len(requests), len(replies)) - 1])
            done.wait(10 if stall else 0)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}/file", requests
        finally:
            done.set()
            server.shutdown()


@pytest.mark.parametrize(
    "reply, stall, cause",
    [
        (OK + b"Transfer-Encoding: chunked\r\n\r\nff\r\nabc", False, "IncompleteRead"),
        (OK + b"Content-Length: 100\r\n\r\nabc", False, "cut short"),
        (OK + b"Content-Length: 100\r\n\r\nabc", True, "timed out"),
        (b"", True, "timed out"),
        (b"HTTP/1.1 404 Not Found\r\n\r\n", False, "404"),
    ],
)
def test_a_bad_reply_gives_one_line_and_no_file(reply, stall, cause, monkeypatch):
    assert download.TIMEOUT <= 60
    monkeypatch.setattr(download, "TIMEOUT", 0.3)
    message = f"^can't download .*{cause}.*save it as file.$"
    with replying(reply, stall=stall) as (url, _), pytest.raises(OSError, match=message):
        download.download(url, Path("file"), "md5", None)
    assert not list(Path().iterdir())


WHOLE, MD5 = OK + b"Content-Length: 6\r\n\r\nabcdef", hashlib.md5(b"abcdef").hexdigest()


def busy(code, after):
    return f"HTTP/1.1 {code} Busy\r\nRetry-After: {after}\r\n\r\n".encode()


def test_a_busy_server_is_asked_again_when_it_says(waits):
    later = formatdate(time.time() + 60, usegmt=True)
    with replying(busy(429, 7), busy(503, later), WHOLE) as (url, _):
        download.download(url, Path("file"), "md5", MD5)
    assert Path("file").read_bytes() == b"abcdef" and waits == pytest.approx([7, 60], abs=5)
    assert waits[0] == 7


@pytest.mark.parametrize(
    "reply, tries", [(busy(404, 1), 1), (busy(503, 9999), 1), (busy(503, 1), 5)]
)
def test_it_gives_up(reply, tries):
    with replying(reply) as (url, requests), pytest.raises(OSError, match="can't download"):
        download.download(url, Path("file"), "md5", MD5)
    assert len(requests) == tries


@pytest.mark.parametrize("rest", [b"HTTP/1.1 206 Partial\r\nContent-Length: 2\r\n\r\nef", WHOLE])
def test_a_cut_download_goes_on_or_starts_again_as_the_server_allows(rest):
    with replying(WHOLE[:-2], rest) as (url, requests):
        download.download(url, Path("file"), "md5", MD5)
    assert Path("file").read_bytes() == b"abcdef" and b"Range: bytes=4-" in requests[1]
