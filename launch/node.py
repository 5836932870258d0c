"""One node of a job: a torchrun agent, and what to make of its end. All launchers start this.

Under any other scheduler, run it once on each node, with the same arguments but for --node-rank.
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import psutil

from pipeline.config.load import load_config
from pipeline.errors import (
    CRASH_REPORT,
    INTERRUPTED,
    MISTAKE_REPORT,
    REPORTS_VARIABLE,
    STOP_REPORT,
    UserError,
    exit_status,
)
from pipeline.runtime import environment
from pipeline.runtime.preemption import stop_requests

# Exit statuses, beside 0 and INTERRUPTED. Neither is worth starting the node again.
MISTAKE, GAVE_UP = 1, 3
GRACE_SECONDS = 120  # for finishing a step and saving
_LAST_CALL_SECONDS = 10  # how long a job that has its least nodes waits for more


@dataclass(frozen=True)
class NodeCount:
    least: int
    most: int

    @classmethod
    def parse(cls, text: str) -> "NodeCount":
        numbers = [int(part) if part.isdecimal() else 0 for part in text.split(":")]
        if len(numbers) > 2 or not 1 <= numbers[0] <= numbers[-1]:
            raise UserError(f"NODES cannot be '{text}'. Give a number from 1, or a range such as 2:4.")
        return cls(numbers[0], numbers[-1])


@dataclass
class Orders:
    """What a launcher sends to a node. They go over standard input, where no other user and no shell sees them."""

    arguments: list[str]  # the recipe and the overrides
    nodes: NodeCount
    endpoint: str  # host:port, or a folder when all the nodes are on one machine
    hosts_endpoint: bool
    peer: str  # another node's address; the interface that reaches it carries the job
    gpus: int | None  # by default all that are visible
    folder: str = "."
    variables: dict[str, str] = field(default_factory=dict)


def run_node(orders: Orders, launched: bool) -> int:
    os.chdir(orders.folder)
    os.environ.update(orders.variables)
    with tempfile.TemporaryDirectory(prefix="yolov3-") as scratch, stop_requests() as stop_requested:
        if launched:
            threading.Thread(target=_set_at_end_of_input, args=[stop_requested], daemon=True).start()
        mistake, crash, stop = (Path(scratch, name) for name in (MISTAKE_REPORT, CRASH_REPORT, STOP_REPORT))
        with _start_agent(orders, scratch) as agent:
            while agent.poll() is None and not (stop_requested.wait(0.05) or mistake.exists() or stop.exists()):
                pass
            agent.terminate()
            agent.wait()
        if mistake.exists():
            raise UserError(mistake.read_text("utf-8"))
        if agent.returncode and crash.exists():  # Also when stopped: another node's echo may have ended first.
            print(f"error: {crash.read_text('utf-8').rstrip()}", file=sys.stderr)
        if agent.returncode and (stop_requested.is_set() or stop.exists()):
            return INTERRUPTED
        if agent.returncode < 0:
            return 128 - agent.returncode
        return agent.returncode and GAVE_UP


def _set_at_end_of_input(event: threading.Event) -> None:
    os.read(0, 1)
    event.set()


def _start_agent(orders: Orders, scratch: str) -> subprocess.Popen:
    config = load_config(orders.arguments[0], orders.arguments[1:])
    gpus = 0 if config.train.device == "cpu" else visible_gpus(orders.gpus)
    address, interface = _route_to(orders.peer)
    rendezvous = {"join_timeout": config.run.timeout_seconds, "last_call_timeout": _LAST_CALL_SECONDS}
    variables = {
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(GRACE_SECONDS),
        **os.environ,
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # A new store for each attempt holds no dead worker's entries.
        REPORTS_VARIABLE: scratch,
        environment.LIFELINE: "1",
    }
    if not gpus:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    if Path(orders.endpoint).is_absolute():
        # torch's TCP store listens on every interface. Through files, nothing does, and no two jobs clash.
        endpoint, meeting = f"{orders.endpoint}/agents", "store_type=file"
        variables[environment.STORE_DIR] = orders.endpoint
    else:
        endpoint, meeting = orders.endpoint, f"is_host={int(orders.hosts_endpoint)}"
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nnodes={orders.nodes.least}:{orders.nodes.most}"),
        *(f"--nproc-per-node={max(1, gpus)}", f"--max-restarts={config.run.restarts}", f"--local-addr={address}"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", "--rdzv-id=yolov3", f"--log-dir={scratch}"),
        f"--rdzv-conf={meeting}," + ",".join(f"{key}={value}" for key, value in rendezvous.items()),
        *("-m", "pipeline", "train", *orders.arguments),
    ]
    # A scheduler sends SIGUSR1 to every process, and it would kill the agent. Being ignored is inherited.
    handler = signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    try:
        return subprocess.Popen(command, env=variables, stdin=subprocess.PIPE)
    finally:
        signal.signal(signal.SIGUSR1, handler)


def visible_gpus(wanted: int | None = None) -> int:
    if wanted is not None:
        return wanted
    import torch

    return torch.cuda.device_count()


def _route_to(peer: str) -> tuple[str, str]:
    """Our address and interface on the way there. A machine's own name often gives loopback, which no peer reaches."""
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((peer, 1))  # This sends nothing.
            address = probe.getsockname()[0]
    except OSError as error:
        raise UserError(
            f"{socket.gethostname()} has no way to {peer}: {error}. Name the nodes by IPv4 address."
        ) from None
    interfaces = psutil.net_if_addrs().items()
    return address, next(name for name, own in interfaces if any(entry.address == address for entry in own))


def _main(arguments: argparse.Namespace) -> int:
    if arguments.free_port:
        with socket.socket() as probe:
            probe.bind(("", 0))
            print(probe.getsockname()[1])
        return 0
    if arguments.launched:
        # Byte by byte: what follows the orders is only the end of the input, which asks us to stop.
        line = b"".join(iter(lambda: os.read(0, 1).strip(b"\n"), b""))
        return run_node(msgspec.json.decode(line, type=Orders), launched=True)
    host, _, port = (arguments.endpoint or "").rpartition(":")
    if not (host and port.isdecimal() and arguments.node_rank is not None and arguments.settings):
        raise UserError("Give --endpoint ADDRESS:PORT, --node-rank N and a recipe. See --help.")
    nodes = NodeCount.parse(arguments.nodes)
    orders = Orders(arguments.settings, nodes, arguments.endpoint, arguments.node_rank == 0, host, arguments.gpus)
    return run_node(orders, launched=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", default="1", help="nodes in the job: a number, or least:most")
    parser.add_argument("--node-rank", type=int, help="this node's number; node 0 hosts the rendezvous")
    parser.add_argument("--endpoint", metavar="ADDRESS:PORT", help="node 0's IPv4 address, and a free port on it")
    parser.add_argument("--gpus", type=int, help="GPUs to use here; by default all")
    parser.add_argument("settings", nargs="*", metavar="RECIPE key=value")
    parser.add_argument("--launched", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--free-port", action="store_true", help=argparse.SUPPRESS)
    raise SystemExit(exit_status(lambda: _main(parser.parse_args())))
