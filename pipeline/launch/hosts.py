"""Where the nodes of a job run. This machine, ssh and SLURM differ only in how a command gets there."""

import logging
import os
import re
import shlex
import socket
import subprocess
from dataclasses import dataclass, field

from pipeline.errors import UserError
from pipeline.runtime.contract import YOLOV3, NodeCount
from pipeline.runtime.parallel import usable_cores

logger = logging.getLogger(__name__)

NODE_COMMAND = [*YOLOV3, "node"]
_SSH = ["ssh", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=20", "-o", "ServerAliveInterval=15"]
_CORES_PER_SPARE_CORE = 8


@dataclass(frozen=True)
class Host:
    name: str
    address: str = "127.0.0.1"
    command: list[str] = field(default_factory=lambda: NODE_COMMAND)  # runs `yolov3 node` there
    gpus: int | None = None
    cores_per_rank: int | None = None
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def is_local(self) -> bool:
        return self.command == NODE_COMMAND


@dataclass(frozen=True)
class EvaluatorPlace:
    device: str = "auto"
    prefix: list[str] = field(default_factory=list)  # runs a command there
    variables: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Cluster:
    hosts: list[Host]
    count: NodeCount
    live_evaluator: EvaluatorPlace | None  # beside the nodes, if there is room
    last_evaluator: EvaluatorPlace = field(default_factory=EvaluatorPlace)


@dataclass(frozen=True)
class MachineShares:
    """How local nodes share this machine."""

    gpus: list[list[str]]  # each node's; empty on a CPU
    cores_per_rank: int
    evaluator: dict[str, str] | None = None  # its environment

    def hosts(self) -> list[Host]:
        cores = self.cores_per_rank
        return [
            Host(f"node {number}", gpus=len(gpus), cores_per_rank=cores, variables=_share(gpus, cores))
            for number, gpus in enumerate(self.gpus)
        ]


def local_cluster(nodes: NodeCount | None, gpus: int | None) -> Cluster:
    wanted = nodes or NodeCount(1, 1)
    shares = share_machine(wanted.most, gpus, [] if gpus == 0 else _local_gpus(), usable_cores())
    hosts, evaluator = shares.hosts(), EvaluatorPlace(variables=shares.evaluator) if shares.evaluator else None
    return Cluster(hosts, NodeCount(min(wanted.least, len(hosts)), len(hosts)), evaluator)


def _share(gpus: list[str], cores: int) -> dict[str, str]:
    # A GPU's cores load its data.
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "OMP_NUM_THREADS": "1" if gpus else str(cores)}


def visible_gpus() -> int:
    import torch  # A node that is told its GPUs starts without it.

    return torch.cuda.device_count()


def _local_gpus() -> list[str]:
    count, listed = visible_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


def share_machine(nodes: int, gpus_per_node: int | None, gpus: list[str], cores: int) -> MachineShares:
    """Each rank gets a GPU and an even share of the cores. An evaluator gets what can be spared."""
    spare = gpus if gpus_per_node != 0 else []
    if gpus_per_node is None:
        if 0 < len(gpus) < nodes:
            logger.warning(f"Starting {len(gpus)} of {nodes} nodes, since each needs a GPU. The batches are the same.")
            nodes = len(gpus)
        gpus_per_node = len(gpus) // nodes
    if nodes * gpus_per_node > len(gpus):
        raise UserError(
            f"{nodes} nodes of {gpus_per_node} GPUs need {nodes * gpus_per_node} GPUs, and {len(gpus)} are "
            "visible. Ask for fewer, or for 0 GPUs to train on the CPU."
        )
    ranks, spare = nodes * max(1, gpus_per_node), spare[nodes * gpus_per_node :][:1]
    spare_cores = cores // _CORES_PER_SPARE_CORE if cores >= 4 * ranks else 0
    return MachineShares(
        [gpus[node * gpus_per_node : (node + 1) * gpus_per_node] for node in range(nodes)],
        max(1, (cores - spare_cores) // ranks),
        _share(spare, spare_cores) if spare or spare_cores else None,
    )


def ssh_cluster(names: str, nodes: NodeCount | None, gpus: int | None) -> Cluster:
    """Each host needs this Python environment and the current folder at the same paths."""
    hosts, ssh = [], [*_SSH, *shlex.split(os.environ.get("SSH_ARGS", ""))]
    for name in filter(None, map(str.strip, names.split(","))):
        if not re.fullmatch(r"\w[\w.@-]*", name):
            raise UserError(f"A host cannot be '{name}'. Give names or addresses with commas between, as in a,b.")
        # The name may be an alias.
        settings = dict(line.partition(" ")[::2] for line in output_of(*ssh, "-G", name).splitlines())
        hosts.append(Host(name, settings["hostname"], [*ssh, name, shlex.join(NODE_COMMAND)], gpus))
    hosts, count = first_of(hosts, nodes)
    trains_here = any(_is_this_machine(host.address) for host in hosts)  # Its GPUs' memory is then taken.
    return Cluster(hosts, count, on_spare_cores(usable_cores(), "cpu" if trains_here else "auto", []))


def _is_this_machine(address: str) -> bool:
    try:
        with socket.socket() as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True


def on_spare_cores(cores: int, device: str, prefix: list[str]) -> EvaluatorPlace:
    """On a machine that has other work."""
    return EvaluatorPlace(device, prefix, {"OMP_NUM_THREADS": str(max(1, cores // _CORES_PER_SPARE_CORE))})


def first_of(hosts: list[Host], nodes: NodeCount | None) -> tuple[list[Host], NodeCount]:
    nodes = nodes or NodeCount(*[max(1, len(hosts))] * 2)
    if len(hosts) < nodes.least:
        names = ", ".join(host.name for host in hosts)
        raise UserError(f"{nodes.least} nodes are asked for, and there are {len(hosts)} ({names}). Ask for fewer.")
    return hosts[: nodes.most], NodeCount(nodes.least, min(nodes.most, len(hosts)))


def output_of(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise UserError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout
