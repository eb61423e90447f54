import hashlib
import socket
import socketserver
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from support import download

OK = b"HTTP/1.1 200 OK\r\n"


@contextmanager
def replying(reply, stall):
    """The address of a loopback server that sends this, and then hangs up or falls silent."""
    done = threading.Event()

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(4096)
            self.request.sendall(reply)
            done.wait(10 if stall else 0)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}/file"
        finally:
            done.set()
            server.shutdown()


@pytest.mark.parametrize(
    "reply, stall, cause",
    [
        (OK + b"Transfer-Encoding: chunked\r\n\r\nff\r\nabc", False, "IncompleteRead"),
        (OK + b"Content-Length: 100\r\n\r\nabc", False, "invalid hash"),
        (OK + b"Content-Length: 100\r\n\r\nabc", True, "timed out"),
        (b"", True, "timed out"),
        (b"HTTP/1.1 404 Not Found\r\n\r\n", False, "404"),
    ],
)
def test_a_bad_reply_gives_one_line_and_no_file(reply, stall, cause, monkeypatch):
    assert download.TIMEOUT <= 60
    usual = socket.getdefaulttimeout()
    monkeypatch.setattr(download, "TIMEOUT", 0.3)
    message = f"^can't download .*{cause}.*save it as file.$"
    with replying(reply, stall) as url, pytest.raises(OSError, match=message):
        download.download(url, Path("file"), hashlib.sha256(b"whole").hexdigest())
    assert not list(Path().iterdir()) and socket.getdefaulttimeout() == usual
