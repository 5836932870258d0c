"""Starting a job's nodes, and what happens when one ends. torchrun restarts workers; this restarts nodes."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from pipeline.errors import TrainingFailed, UserError
from pipeline.filesystem.outages import riding_out
from pipeline.launch.hosts import Cluster, Host, output_of
from pipeline.runtime.contract import (
    GAVE_UP,
    GRACE_SECONDS,
    INTERRUPTED,
    MISTAKE,
    Ending,
    Orders,
    RankSettings,
    RankWork,
    Report,
    import_path_variable,
)

logger = logging.getLogger(__name__)

_FORWARDED = (
    *("NCCL_", "TORCH_NCCL_", "GLOO_", "FI_", "UCX_", "LD_LIBRARY_PATH", "OMP_NUM_THREADS"),
    *("WANDB_", "HF_", "AWS_", "GOOGLE_", "YOLOV3_MIRROR", "YOLOV3_HOLD_SECONDS"),
)
_REJOIN_SECONDS = 45  # The others take about half a minute to give a node up and go on.
_LOG_LINES_SHOWN = 30


class Node:
    def __init__(self, host: Host, orders: Orders, log: Path) -> None:
        self.host, self.orders, self.log = host, orders, log
        with riding_out(lambda: log.open("ab"), log) as file:
            self._log_start = file.tell()
            self.process = subprocess.Popen(
                [*host.command, "--launched"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=file if orders.rank_settings.caller_socket else None,  # A caller shows the progress itself.
                stderr=file,
                env=os.environ | import_path_variable(),
                start_new_session=True,  # Ctrl-C then reaches it once, through us.
            )
        assert self.process.stdin
        self._lifeline = self.process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._lifeline.write(msgspec.json.encode(orders) + b"\n")

    def ask_to_stop(self) -> None:
        self._lifeline.close()

    def report(self) -> Report | None:
        return Report.last_in(self._own_log())

    def was_cancelled(self) -> bool:
        return self.process.returncode == INTERRUPTED and self.report() == Report("cancel")

    def last_words(self) -> str:
        """Its report, or else the end of its log. SLURM's lines only repeat the status, unless they are all."""
        if report := self.report():
            return report.text.rstrip()
        lines = self._own_log().splitlines()
        lines = [line for line in lines if not line.startswith(("srun:", "slurmstepd"))] or lines
        return "\n".join(lines[-_LOG_LINES_SHOWN:])

    def _own_log(self) -> str:
        with riding_out(lambda: self.log.open("rb"), self.log) as file:
            file.seek(self._log_start)
            return file.read().decode(errors="replace")


@dataclass(frozen=True)
class Supervisor:
    cluster: Cluster
    arguments: list[str]
    log_dir: Path
    restarts: int
    caller_socket: str = ""
    work: RankWork = "train"

    def run(self, stop_requested: threading.Event) -> Ending:
        """Raises if the job failed."""
        for attempt in range(self.restarts + 1):
            with tempfile.TemporaryDirectory(prefix="yolov3-") as meeting:
                nodes = self._start(meeting)
                try:
                    ended = self._watch(nodes, stop_requested)
                finally:
                    _stop(nodes)
            if any(node.process.returncode == 0 for node in nodes):
                return "finished"
            if mistaken := [node for node in nodes if node.process.returncode == MISTAKE]:
                raise UserError(mistaken[0].last_words())
            statuses = {node.process.returncode for node in ended}
            if stop_requested.is_set() or INTERRUPTED in statuses:
                return "cancelled" if any(node.was_cancelled() for node in nodes) else "stopped"
            cause = _first_cause(ended, nodes)
            if statuses == {GAVE_UP} or attempt == self.restarts:
                break
            logger.warning(f"{cause} Starting the job again ({attempt + 1} of {self.restarts}).")
        raise TrainingFailed(f"{cause}\nThe logs are in {self.log_dir}. The same command resumes.")

    def _start(self, meeting: str) -> list[Node]:
        hosts, count = self.cluster.hosts, self.cluster.count
        first, endpoint = (hosts[0], meeting) if hosts[0].is_local else self._rendezvous()
        forwarded = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
        nodes = []
        for number, host in enumerate(hosts):
            peer = next((other for other in (first, *hosts) if other is not host), host).address
            variables = host.variables | forwarded | import_path_variable()
            settings = RankSettings(host.name, host.cores_per_rank, has_node_log=True, caller_socket=self.caller_socket)
            place = endpoint, host is first, peer, host.gpus, str(Path.cwd())
            orders = Orders(self.arguments, count, *place, variables, settings, self.work)
            nodes.append(Node(host, orders, self.log_dir / f"node-{number}.log"))
        return nodes

    def _rendezvous(self) -> tuple[Host, str]:
        """The first host that answers hosts it, on a port that is free there."""
        for host in self.cluster.hosts:
            try:
                return host, f"{host.address}:{output_of(*host.command, '--free-port').split()[-1]}"
            except UserError as error:
                refusal = f"{host.name}: {error}"
        raise UserError(
            f"No node could be started. {refusal}\nEach needs the package in {sys.prefix}, and no password."
        )

    def _watch(self, nodes: list[Node], stop_requested: threading.Event) -> list[Node]:
        """Return when the job cannot or need not go on, with the nodes that had ended by themselves."""
        ended_at: dict[Node, float] = {}
        while not stop_requested.wait(0.05):
            ended = [node for node in nodes if node.process.poll() is not None]
            if len(nodes) - len(ended) < self.cluster.count.least or any(map(_ends_the_job, ended)):
                return ended
            for node in ended:
                if all(earlier.host is not node.host for earlier in ended_at):
                    logger.warning(f"{node.host.name} has left, and the others go on. See {node.log}")
                away = time.monotonic() - ended_at.setdefault(node, time.monotonic())
                if node.process.returncode != GAVE_UP and away > _REJOIN_SECONDS:
                    _stop([node])
                    nodes[nodes.index(node)] = Node(node.host, node.orders, node.log)
        return []


def _ends_the_job(node: Node) -> bool:
    holds_the_rendezvous = node.orders.hosts_endpoint and not node.host.is_local
    return node.process.returncode in (0, MISTAKE) or holds_the_rendezvous or node.was_cancelled()


def _stop(nodes: list[Node]) -> None:
    for node in nodes:
        node.ask_to_stop()
    deadline = time.monotonic() + GRACE_SECONDS + 10
    try:
        for node in nodes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                node.process.wait(deadline - time.monotonic())
    finally:  # A second Ctrl-C comes here at once.
        for node in nodes:
            _kill(node)


def _kill(node: Node) -> None:
    if node.process.poll() is None:
        with contextlib.suppress(psutil.Error):  # Workers have sessions of their own, and a stuck one would stay.
            for descendant in psutil.Process(node.process.pid).children(recursive=True):
                descendant.kill()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(node.process.pid, signal.SIGKILL)  # A killed node leaves its agent behind.
    node.process.wait()


def _first_cause(ended: list[Node], nodes: list[Node]) -> str:
    """A killed node leaves no report, and makes the others fail. So those are looked for first."""
    for node in ended:
        status = node.process.returncode
        if status < 0 or 128 < status < 128 + signal.SIGRTMIN:
            return f"{node.host.name.capitalize()} was killed by {signal.Signals(abs(status) % 128).name}."
        if status != GAVE_UP:
            return f"{node.host.name.capitalize()} was lost: {node.last_words().rpartition(chr(10))[2]}"
    reports = [(node, report) for node in nodes if (report := node.report())]
    for node, report in reports:
        if report.kind == "crash":
            return f"The job failed on {node.host.name}:\n{node.last_words()}"
    for node, report in reports:
        hint = " If memory was short, lower train.micro_batch_size." if report.text == "SIGKILL" else ""
        return f"A worker on {node.host.name} was killed by {report.text}.{hint}"
    return f"The job failed on {ended[0].host.name}:\n{ended[0].last_words()}"
