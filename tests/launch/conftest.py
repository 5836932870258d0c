import os
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from servers import serving
from support import run


class Namespaces:
    """Two network namespaces on one wire."""

    addresses = "192.0.2.1", "192.0.2.2"

    def __init__(self, undo):
        self.names, self._undo = [f"yolov3-{uuid.uuid4().hex[:8]}" for _ in self.addresses], undo
        for name in self.names:
            run(["ip", "netns", "add", name])
            undo.callback(run, ["ip", "netns", "delete", name])
        first, second = self.names
        run(["ip", "-n", first, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", second])
        for name, address in zip(self.names, self.addresses, strict=True):
            for command in (f"addr add {address}/24 dev wire", "link set wire up", "link set lo up"):
                run(["ip", "-n", name, *command.split()])

    def prefix(self, index):
        return ["ip", "netns", "exec", self.names[index], "env", "-u", "GLOO_SOCKET_IFNAME"]

    def name_first(self, host):
        for name in self.names:
            (folder := Path("/etc/netns", name)).mkdir(parents=True)
            self._undo.callback(shutil.rmtree, folder)
            (folder / "hosts").write_text(f"127.0.0.1 localhost\n{self.addresses[0]} {host}\n")

    def let_in(self, server):
        """Serve a WSGI server's application at the same loopback port in each namespace too."""
        from werkzeug.serving import make_server

        def listen_in(name):
            with Path("/run/netns", name).open() as namespace:
                os.setns(namespace, os.CLONE_NEWNET)  # for this thread alone
            return make_server("127.0.0.1", server.server_port, server.app, threaded=True)

        for name in self.names:
            with ThreadPoolExecutor(1) as thread:
                self._undo.enter_context(serving(thread.submit(listen_in, name).result()))


@pytest.fixture
def namespaces():
    with ExitStack() as undo:
        yield Namespaces(undo)
