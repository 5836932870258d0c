"""Where the nodes of a job run. This machine, ssh and SLURM differ only in how a command gets there."""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from node import NodeCount, visible_gpus
from pipeline.errors import UserError
from pipeline.runtime import environment

NODE_COMMAND = [sys.executable, str(Path(__file__).absolute().with_name("node.py"))]
_SSH = ["ssh", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=20", "-o", "ServerAliveInterval=15"]
_SRUN = ["srun", "--nodes=1", "--ntasks=1", "--overlap", "--cpu-bind=none", "--export=ALL"]


@dataclass(frozen=True)
class Place:
    name: str
    address: str = "127.0.0.1"
    command: list[str] = field(default_factory=lambda: NODE_COMMAND)  # runs node.py there
    gpus: int | None = None
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def is_local(self) -> bool:
        return self.command == NODE_COMMAND


@dataclass(frozen=True)
class Layout:
    """How local nodes share this machine."""

    gpus: list[list[str]]  # each node's; empty on a CPU
    cores_per_rank: int
    evaluator: dict[str, str] | None = None  # the environment of one that runs beside them, if there is room

    def places(self) -> list[Place]:
        return [
            Place(f"node {number}", gpus=len(gpus), variables=self._variables(gpus))
            for number, gpus in enumerate(self.gpus)
        ]

    def _variables(self, gpus: list[str]) -> dict[str, str]:
        return _share(gpus, self.cores_per_rank) | {environment.CORES_PER_RANK: str(self.cores_per_rank)}


def _share(gpus: list[str], cores: int) -> dict[str, str]:
    # A GPU's cores load its data.
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "OMP_NUM_THREADS": "1" if gpus else str(cores)}


def local_gpus() -> list[str]:
    count, listed = visible_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


def share_machine(nodes: int, gpus_per_node: int | None, gpus: list[str], cores: int) -> Layout:
    """Each rank gets a GPU and an even share of the cores. An evaluator gets what can be spared."""
    spare = gpus if gpus_per_node != 0 else []
    if gpus_per_node is None:
        if 0 < len(gpus) < nodes:
            print(f"Starting {len(gpus)} of {nodes} nodes, since each needs a GPU. The batches are the same.")
            nodes = len(gpus)
        gpus_per_node = len(gpus) // nodes
    if nodes * gpus_per_node > len(gpus):
        raise UserError(
            f"NODES={nodes} with GPUS={gpus_per_node} needs {nodes * gpus_per_node} GPUs, and {len(gpus)} are "
            "visible. Lower them, or set GPUS=0 for the CPU."
        )
    ranks, spare = nodes * max(1, gpus_per_node), spare[nodes * gpus_per_node :][:1]
    spare_cores = cores // 8 if cores >= 4 * ranks else 0
    return Layout(
        [gpus[node * gpus_per_node : (node + 1) * gpus_per_node] for node in range(nodes)],
        max(1, (cores - spare_cores) // ranks),
        _share(spare, spare_cores) if spare or spare_cores else None,
    )


def ssh_places(hosts: str, gpus: int | None) -> list[Place]:
    """Each host needs this checkout and its environment at the same path."""
    places = []
    for host in filter(None, map(str.strip, hosts.split(","))):
        if not re.fullmatch(r"\w[\w.@-]*", host):
            raise UserError(
                f"HOSTS cannot hold '{host}'. Give names or addresses with commas between, as in HOSTS=a,b."
            )
        ssh = [*_SSH, *shlex.split(os.environ.get("SSH_ARGS", ""))]
        settings = dict(
            line.partition(" ")[::2] for line in output_of(*ssh, "-G", host).splitlines()
        )  # It may be an alias.
        places.append(Place(host, settings["hostname"], [*ssh, host, shlex.join(NODE_COMMAND)], gpus))
    return places


def slurm_places(gpus: int | None) -> list[Place]:
    # srun no longer takes this from the allocation by itself.
    cores = [f"--cpus-per-task={count}" for count in [os.environ.get("SLURM_CPUS_PER_TASK")] if count]
    described = output_of("scontrol", "--oneliner", "show", "node", os.environ["SLURM_JOB_NODELIST"])
    return [
        Place(name, address, [*_SRUN, *cores, f"--nodelist={name}", *NODE_COMMAND], gpus)
        for name, address in re.findall(r"NodeName=(\S+).*? NodeAddr=(\S+)", described)
    ]


def chosen(places: list[Place], nodes: NodeCount | None) -> tuple[list[Place], NodeCount]:
    nodes = nodes or NodeCount(*[max(1, len(places))] * 2)
    if len(places) < nodes.least:
        names = ", ".join(place.name for place in places)
        raise UserError(
            f"NODES asks for {nodes.least} nodes, and there are {len(places)} ({names}). Lower it, or add some."
        )
    return places[: nodes.most], NodeCount(nodes.least, min(nodes.most, len(places)))


def output_of(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise UserError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout
