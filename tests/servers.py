"""Real servers on loopback, and a proxy that makes their connections fail."""

import contextlib
import functools
import http.server
import itertools
import re
import socket
import socketserver
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit


@contextlib.contextmanager
def serving(server):
    """Gives the server's address as a URL."""
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_address[1]}"
    finally:
        server.shutdown()
        server.server_close()


class _Files(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        if self.server.is_away:
            self.close_connection = True
            return None
        self.server.requests.append((self.path, self.headers["Range"]))
        path, wanted = (
            Path(self.translate_path(self.path)),
            re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or ""),
        )
        if urlsplit(self.path).query != self.server.signature:
            return self.send_error(403)
        if not (wanted and self.server.ranges and path.is_file()):
            return super().do_GET()
        start, size = int(wanted[1]), path.stat().st_size
        stop = min(int(wanted[2] or size) + 1, size)
        if start >= size:
            return self.send_error(416)
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        self.send_header("Content-Length", str(stop - start))
        self.end_headers()
        with path.open("rb") as file:
            return self.connection.sendfile(file, start, stop - start)

    def log_message(self, *_):
        pass


class FileServer(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, folder, signature="", ranges=True):
        super().__init__(("127.0.0.1", 0), functools.partial(_Files, directory=folder))
        self.signature, self.ranges, self.requests, self.is_away = signature, ranges, [], False

    def handle_error(self, *_):
        pass  # Clients hang up on purpose.


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy = self.server
        with socket.create_connection(proxy.target) as upstream, contextlib.suppress(OSError):
            for end in (upstream, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.pass_requests, args=[upstream], daemon=True).start()
            while content := upstream.recv(2**16):
                fault = proxy.next_fault() if len(content) > 2000 else None  # only in a body
                self.request.sendall(content[: len(content) // 2] if fault else content)
                if fault:
                    time.sleep(3 if fault == "stall" else 0)
                    break

    def pass_requests(self, upstream):
        with contextlib.suppress(OSError):
            while content := self.request.recv(2**16):
                time.sleep(self.server.delay if content.startswith((b"GET ", b"HEAD ")) else 0)
                upstream.sendall(content)
            upstream.shutdown(socket.SHUT_RDWR)


class FaultyProxy(socketserver.ThreadingTCPServer):
    """Cuts or stalls responses midway, in the order of `faults`, and delays each request."""

    request_queue_size = 128

    def __init__(self, url, faults=(), delay=0):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target, self.delay, self.faults_made = ("127.0.0.1", urlsplit(url).port), delay, []
        self._faults = itertools.chain(faults, itertools.repeat(None))

    def next_fault(self):
        fault = next(self._faults)
        self.faults_made += [fault] if fault else []
        return fault
