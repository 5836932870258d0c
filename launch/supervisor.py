"""Starting a job's nodes, and what happens when one ends. torchrun restarts workers; this restarts nodes."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

from node import GAVE_UP, GRACE_SECONDS, MISTAKE, NodeCount, Orders
from pipeline.errors import INTERRUPTED, UserError
from pipeline.runtime import environment
from pipeline.runtime.preemption import stop_requests
from places import Place, output_of

_FORWARDED = ("NCCL_", "TORCH_NCCL_", "GLOO_", "WANDB_", "HF_", "AWS_", "OMP_NUM_THREADS")
_REJOIN_SECONDS = 45  # The others take about half a minute to give a node up and go on.
_LOG_LINES_SHOWN = 30


class Node:
    def __init__(self, place: Place, orders: Orders, log: Path) -> None:
        self.place, self.orders, self.log = place, orders, log
        with log.open("ab") as errors:
            self._log_start = errors.tell()
            # In a session of its own, so that Ctrl-C reaches it once, through us.
            self.process = subprocess.Popen(
                [*place.command, "--launched"], bufsize=0, stdin=subprocess.PIPE, stderr=errors, start_new_session=True
            )
        assert self.process.stdin
        self._lifeline = self.process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._lifeline.write(msgspec.json.encode(orders) + b"\n")

    def ask_to_stop(self) -> None:
        """The end of its input crosses ssh and srun, as a signal would not. It also comes when we are killed."""
        self._lifeline.close()

    def last_words(self) -> str:
        with self.log.open("rb") as file:
            file.seek(self._log_start)
            return re.sub(r"(?m)^(srun|slurmstepd)\b.*\n", "", file.read().decode(errors="replace"))


@dataclass
class Job:
    places: list[Place]
    count: NodeCount
    arguments: list[str]
    log_dir: Path
    restarts: int

    def run(self) -> bool:
        """Gives True once training has finished and False if it was asked to stop. Raises if it failed."""
        self.log_dir.mkdir(parents=True, exist_ok=True)
        with stop_requests() as stop_requested:
            for attempt in range(self.restarts + 1):
                with tempfile.TemporaryDirectory(prefix="yolov3-") as meeting:
                    nodes = self._start(meeting)
                    try:
                        ended = self._watch(nodes, stop_requested)
                    finally:
                        _stop(nodes)
                if any(node.process.returncode == 0 for node in nodes):
                    return True
                if mistaken := [node for node in nodes if node.process.returncode == MISTAKE]:
                    raise UserError(_final_error(mistaken[0]))
                statuses = {node.process.returncode for node in ended}
                if stop_requested.is_set() or INTERRUPTED in statuses:
                    return False
                cause = _first_cause(ended, nodes)
                if statuses == {GAVE_UP} or attempt == self.restarts:
                    break
                print(f"warning: {cause} Starting the job again ({attempt + 1} of {self.restarts}).", file=sys.stderr)
        raise UserError(f"{cause}\nThe logs are in {self.log_dir}. The same command resumes.")

    def _start(self, meeting: str) -> list[Node]:
        host, endpoint = (self.places[0], meeting) if self.places[0].is_local else self._rendezvous()
        forwarded = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
        nodes = []
        for number, place in enumerate(self.places):
            peer = next((other for other in (host, *self.places) if other is not place), place).address
            variables = forwarded | place.variables | {environment.NODE_NAME: place.name}
            orders = Orders(
                self.arguments, self.count, endpoint, place is host, peer, place.gpus, str(Path.cwd()), variables
            )
            nodes.append(Node(place, orders, self.log_dir / f"node-{number}.log"))
        return nodes

    def _rendezvous(self) -> tuple[Place, str]:
        """The first place that answers hosts it, on a port that is free there."""
        for place in self.places:
            try:
                return place, f"{place.address}:{output_of(*place.command, '--free-port').split()[-1]}"
            except UserError as error:
                refusal = f"{place.name}: {error}"
        raise UserError(
            f"No node could be started. {refusal}\nEach needs this checkout at {Path.cwd()}, and no password."
        )

    def _watch(self, nodes: list[Node], stop_requested: threading.Event) -> list[Node]:
        """Return when the job cannot or need not go on, with the nodes that had ended by themselves."""
        ended_at: dict[Node, float] = {}
        while not stop_requested.wait(0.05):
            ended = [node for node in nodes if node.process.poll() is not None]
            if len(nodes) - len(ended) < self.count.least or any(map(_ends_the_job, ended)):
                return ended
            for node in ended:
                if all(earlier.place is not node.place for earlier in ended_at):
                    print(f"warning: {node.place.name} has left, and the others go on. See {node.log}", file=sys.stderr)
                away = time.monotonic() - ended_at.setdefault(node, time.monotonic())
                if node.process.returncode != GAVE_UP and away > _REJOIN_SECONDS:
                    _stop([node])
                    nodes[nodes.index(node)] = Node(node.place, node.orders, node.log)
        return []


def _ends_the_job(node: Node) -> bool:
    return node.process.returncode in (0, MISTAKE) or (node.orders.hosts_endpoint and not node.place.is_local)


def _stop(nodes: list[Node]) -> None:
    for node in nodes:
        node.ask_to_stop()
    deadline = time.monotonic() + GRACE_SECONDS + 10
    for node in nodes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            node.process.wait(deadline - time.monotonic())
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(node.process.pid, signal.SIGKILL)  # A killed node leaves its agent behind.
        node.process.wait()


def _final_error(node: Node) -> str:
    _, *errors = re.split(r"(?m)^error: ", text := node.last_words())
    return errors[-1].rstrip() if errors else "\n".join(text.splitlines()[-_LOG_LINES_SHOWN:])


def _first_cause(ended: list[Node], nodes: list[Node]) -> str:
    """A killed process leaves no report, and makes the others fail. So kills are looked for first."""
    for node in ended:
        status = node.process.returncode
        if status < 0 or 128 < status < 128 + signal.SIGRTMIN:
            return f"{node.place.name.capitalize()} was killed by {signal.Signals(abs(status) % 128).name}."
        if status != GAVE_UP:
            return f"{node.place.name.capitalize()} was lost: {_final_error(node).rpartition(chr(10))[2]}"
    for node in nodes:
        if re.search(r"(?m)^error: ", node.last_words()):
            return f"The job failed on {node.place.name}:\n{_final_error(node)}"
    for node in nodes:
        if killed := re.search(
            r"failed \(exitcode: -(?!6\))(\d+)\)", node.last_words()
        ):  # gloo may echo with an abort.
            hint = " If memory was short, lower train.micro_batch_size." if int(killed[1]) == signal.SIGKILL else ""
            return f"A worker on {node.place.name} was killed by {signal.Signals(int(killed[1])).name}.{hint}"
    return f"The job failed on {ended[0].place.name}:\n{_final_error(ended[0])}"
