"""Several torchrun agents on this machine: how they share it, and how they start and stop together."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import CRASH_REPORT, MISTAKE_REPORT, REPORTS_VARIABLE, UserError
from pipeline.runtime.distributed import STORE_VARIABLE
from pipeline.runtime.preemption import LIFELINE_VARIABLE, stop_requests
from pipeline.stages.train import CORES_VARIABLE

_GRACE_SECONDS = 45  # torchrun itself kills its workers after 30.
_LOG_LINES_SHOWN = 40


@dataclass(frozen=True)
class Layout:
    gpus: list[list[str]]  # each node's; empty on a CPU
    cores_per_rank: int

    @property
    def ranks_per_node(self) -> int:
        return max(1, len(self.gpus[0]))

    @property
    def ranks(self) -> int:
        return len(self.gpus) * self.ranks_per_node


def share_machine(nodes: int, gpus_per_node: int | None, visible_gpus: list[str], cores: int) -> Layout:
    """Each GPU goes to one rank, and the cores are split evenly."""
    if gpus_per_node is None:
        if 0 < len(visible_gpus) < nodes:
            print(f"Starting {len(visible_gpus)} of {nodes} nodes, since each needs a GPU. The batches are the same.")
            nodes = len(visible_gpus)
        gpus_per_node = len(visible_gpus) // nodes
    if nodes * gpus_per_node > len(visible_gpus):
        raise UserError(
            f"NODES={nodes} with GPUS={gpus_per_node} needs {nodes * gpus_per_node} GPUs, and {len(visible_gpus)} are "
            "visible. Lower them, or set GPUS=0 for the CPU."
        )
    gpus = [visible_gpus[node * gpus_per_node : (node + 1) * gpus_per_node] for node in range(nodes)]
    return Layout(gpus, max(1, cores // (nodes * max(1, gpus_per_node))))


def run_nodes(layout: Layout, arguments: list[str], log_dir: Path) -> bool:
    """Run `python -m pipeline ARGUMENTS` on every rank. Gives False if asked to stop, and raises on failure."""
    log_dir.mkdir(parents=True, exist_ok=True)
    logs = [log_dir / f"node-{node}.log" for node in range(len(layout.gpus))]
    with tempfile.TemporaryDirectory(prefix="yolov3-") as meeting, stop_requests() as stop_requested:
        agents: list[subprocess.Popen] = []
        try:
            agents.extend(_start(layout, node, arguments, Path(meeting), log) for node, log in enumerate(logs))
            statuses: list[int | None] = [None]
            while None in statuses and not any(statuses) and not stop_requested.wait(0.05):
                statuses = [agent.poll() for agent in agents]
        finally:
            _stop(agents)
        if (mistake := Path(meeting, MISTAKE_REPORT)).exists():
            raise UserError(mistake.read_text())
        if any(statuses):
            cause = _first_cause(statuses, logs, Path(meeting, CRASH_REPORT))
            raise UserError(f"{cause}\nThe logs are in {log_dir}. The same command resumes.")
        return not stop_requested.is_set()


def _first_cause(statuses: list[int | None], logs: list[Path], crash: Path) -> str:
    """A killed process leaves no report, and makes the others crash. So kills are looked for first."""
    texts = [log.read_text(errors="replace") for log in logs]
    for node, (status, text) in enumerate(zip(statuses, texts, strict=True)):
        if status and status < 0:
            return f"Node {node} was killed by {signal.Signals(-status).name}."
        if killed := re.search(r"failed \(exitcode: -(?!6\))(\d+)\)", text):  # An abort, 6, is how gloo may echo.
            return f"A worker on node {node} was killed by {signal.Signals(int(killed[1])).name}. Was memory short?"
    node = next(node for node, status in enumerate(statuses) if status)
    details = crash.read_text() if crash.exists() else "\n".join(texts[node].splitlines()[-_LOG_LINES_SHOWN:])
    return f"The job failed:\n{details.rstrip()}"


def _start(layout: Layout, node: int, arguments: list[str], meeting: Path, log: Path) -> subprocess.Popen:
    # Agents and workers meet through files, so two jobs cannot clash over a port and nothing listens beyond loopback.
    torchrun = [
        *(sys.executable, "-m", "torch.distributed.run"),
        *(f"--nnodes={len(layout.gpus)}", f"--nproc-per-node={layout.ranks_per_node}", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={meeting / 'agents'}"),
        *("--rdzv-id=local", f"--log-dir={meeting / f'node-{node}'}"),
    ]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {
        STORE_VARIABLE: str(meeting),
        REPORTS_VARIABLE: str(meeting),
        LIFELINE_VARIABLE: "1",
        CORES_VARIABLE: str(layout.cores_per_rank),
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "CUDA_VISIBLE_DEVICES": ",".join(layout.gpus[node]),
        "OMP_NUM_THREADS": "1" if layout.gpus[node] else str(layout.cores_per_rank),  # A GPU's cores load its data.
    }
    with log.open("w") as errors:
        # In a session of its own, so that Ctrl-C reaches it once, through us.
        return subprocess.Popen(
            [*torchrun, "-m", "pipeline", *arguments],
            env=environment,
            stdin=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
        )


def _stop(agents: list[subprocess.Popen]) -> None:
    for agent in agents:
        agent.terminate()
    deadline = time.monotonic() + _GRACE_SECONDS
    for agent in agents:
        try:
            agent.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            agent.kill()
            agent.wait()
