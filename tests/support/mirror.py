"""A Debian mirror on loopback, which holds CRIU's real packages and can be made to misbehave."""

import hashlib
import platform
import threading
from contextlib import ExitStack
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch
from urllib.parse import unquote, urlsplit

import msgspec

from ckptorch_criu import download, pins


@cache
def real_packages():
    """From this machine's own mirror and no other: the pinned ones, or else its current ones."""
    with patch.object(download, "load_pins", lambda: pins.Pins([], pins.load_pins().machines)):
        return download.download(None, print)


def pins_for(packages, archives=()):
    """The text of a pins.json, so that a test depends on no public address."""
    listed = [
        pins.Package(path, len(data), hashlib.sha256(data).hexdigest())
        for path, data in packages.items()
    ]
    return msgspec.json.encode(pins.Pins(list(archives), {platform.machine(): listed}))


class Mirror(ExitStack):
    """Serves `files`. As a proxy, it answers for every host itself, and refuses to tunnel."""

    def __init__(self, files, tls=None):
        super().__init__()
        self.files = dict(files)
        self.requests = []
        self.cut_short = set()
        self.answering = threading.Event()
        self.answering.set()
        server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        server.mirror = self
        server.handle_error = lambda *_: None  # Tests kill their clients.
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        self.address = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        self.url = f"{self.address}/debian"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self.callback(server.server_close)
        self.callback(server.shutdown)
        self.callback(self.answering.set)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mirror, path = self.server.mirror, unquote(urlsplit(self.path).path)
        mirror.requests.append(unquote(self.path))
        path = path.removeprefix("/debian/")
        if path not in mirror.files:
            self.send_error(404)
            return
        data = mirror.files[path]
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data[:1000])
        mirror.answering.wait()
        if path not in mirror.cut_short:
            self.wfile.write(data[1000:])

    def do_CONNECT(self):
        self.server.mirror.requests.append(self.path)
        self.send_error(403)

    def log_message(self, *_):
        pass
