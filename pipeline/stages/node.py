"""`yolov3 node`: one node of a job. It runs a torchrun agent, and says why that ended."""

import logging
import os
import signal
import socket
import subprocess
import tempfile
import threading
from contextlib import suppress

import msgspec

from pipeline.errors import UserError
from pipeline.filesystem.outages import is_passing
from pipeline.launch.torchrun import agent_command
from pipeline.process.exits import as_message
from pipeline.process.signals import stop_requests
from pipeline.runtime.contract import GAVE_UP, INTERRUPTED, MISTAKE, NodeCount, Orders, Report

logger = logging.getLogger(__name__)

_NAME_SECONDS = 600


def node(arguments: list[str], nodes: str | None, node_rank: int | None, endpoint: str | None, gpus: int | None) -> int:
    """As any scheduler starts it. What is not given comes from the variables that Kubeflow's trainer sets."""
    variable = os.environ.get
    endpoint = endpoint or f"{variable('PET_MASTER_ADDR', '')}:{variable('PET_MASTER_PORT', '')}"
    host, _, port = endpoint.rpartition(":")
    rank = variable("PET_NODE_RANK", "") if node_rank is None else str(node_rank)
    if not (host and port.isdecimal() and rank.isdecimal() and arguments):
        raise UserError("Give --endpoint ADDRESS:PORT, --node-rank N and a recipe. See --help.")
    count = NodeCount.parse(nodes or variable("PET_NNODES", "1"))
    with stop_requests() as stop_requested:
        if not _wait_for_name(host, stop_requested):
            return INTERRUPTED if stop_requested.is_set() else GAVE_UP
        status, report = _run_agent(Orders(arguments, count, endpoint, int(rank) == 0, host, gpus), stop_requested)
    if report and report.kind != "cancel":
        logger.error(f"A worker was killed by {report.text}." if report.kind == "killed" else report.text.rstrip())
    return status


def _wait_for_name(host: str, stop_requested: threading.Event) -> bool:
    """On Kubernetes, the first node has no name until it has been given a machine."""
    for second in range(_NAME_SECONDS):
        with suppress(socket.gaierror):
            return bool(socket.gethostbyname(host))
        if not second:
            logger.warning(f"There is no host {host} yet. Waiting up to {_NAME_SECONDS // 60} minutes.")
        if stop_requested.wait(1):
            return False
    logger.error(f"There is no host {host}. Check --endpoint, and that the first node has started.")
    return False


def launched_node() -> int:
    """As our own launcher starts it."""
    # Byte by byte: what follows the orders is only the end of the input, which asks us to stop.
    orders = msgspec.json.decode(b"".join(iter(lambda: os.read(0, 1).strip(b"\n"), b"")), type=Orders)
    with stop_requests() as stop_requested:
        threading.Thread(target=_set_at_end_of_input, args=[stop_requested], daemon=True).start()
        try:
            os.chdir(orders.folder)
            os.environ.update(orders.variables)
            status, report = _run_agent(orders, stop_requested)
        except (UserError, OSError) as error:
            status, report = MISTAKE, Report("mistake", as_message(error))
            if is_passing(error):
                status, report = os.EX_TEMPFAIL, Report("crash", report.text)
    if report:
        report.send_to_launcher()
    return status


def print_free_port() -> None:
    with socket.socket() as probe:
        probe.bind(("", 0))
        print(probe.getsockname()[1])


def _run_agent(orders: Orders, stop_requested: threading.Event) -> tuple[int, Report | None]:
    with tempfile.TemporaryDirectory(prefix="yolov3-") as scratch:
        with _start_agent(*agent_command(orders, scratch)) as agent:
            while agent.poll() is None and not (
                stop_requested.wait(0.05) or Report.left_in(scratch, "mistake", "stop", "cancel")
            ):
                pass
            agent.terminate()
            agent.wait()
        if mistake := Report.left_in(scratch, "mistake"):
            return MISTAKE, mistake
        if not agent.returncode:
            return 0, None
        # A cause is passed on also when stopped, since another node may have ended first.
        report = Report.left_in(scratch, "cancel", "crash", "killed")
        if stop_requested.is_set() or Report.left_in(scratch, "stop", "cancel"):
            return INTERRUPTED, report
        return 128 - agent.returncode if agent.returncode < 0 else GAVE_UP, report


def _start_agent(command: list[str], variables: dict[str, str]) -> subprocess.Popen:
    # A scheduler sends SIGUSR1 to every process, and it would kill the agent. Being ignored is inherited.
    handler = signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    try:
        return subprocess.Popen(command, env=variables, stdin=subprocess.PIPE)
    finally:
        signal.signal(signal.SIGUSR1, handler)


def _set_at_end_of_input(event: threading.Event) -> None:
    os.read(0, 1)
    event.set()
