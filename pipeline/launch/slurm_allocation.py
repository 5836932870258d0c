"""The nodes of the SLURM allocation that this process runs in. However it was asked for, each node gets one step."""

import os
import re
from typing import NamedTuple

from pipeline.errors import UserError
from pipeline.launch.hosts import NODE_COMMAND, Cluster, EvaluatorPlace, Host, first_of, on_spare_cores, output_of
from pipeline.runtime.contract import NodeCount

# With no count of cores and `--mem=0`, a step has all the cores and memory that the job holds on its node.
_SRUN = ["srun", "--nodes=1", "--ntasks=1", "--overlap", "--cpu-bind=none", "--export=ALL", "--mem=0"]
# srun would read the whole job's request from these variables, and apply it to the one task of a step.
_JOB_REQUEST = re.compile(r"(SLURM|SRUN)_(GPU|GRES|STEP_GRES|TRES_|NTASKS|NPROCS|CPUS_PER_|MEM_PER_|EXACT)")


class _Share(NamedTuple):
    """What the job holds on one node."""

    name: str
    address: str
    cores: int
    gpus: int

    @property
    def step(self) -> list[str]:
        cleared = [f"--unset={name}" for name in os.environ if _JOB_REQUEST.match(name)]
        # Every site knows --gres, but a step would inherit the job's total from --gpus unless it gives its own.
        gpus = f"--gpus={self.gpus}" if "SLURM_GPUS" in os.environ else f"--gres=gpu:{self.gpus}"
        return ["env", *cleared, *_SRUN, f"--nodelist={self.name}", *[gpus] * bool(self.gpus)]


def is_in_allocation() -> bool:
    return "SLURM_JOB_NODELIST" in os.environ


def slurm_cluster(nodes: NodeCount | None, gpus: int | None) -> Cluster:
    shares = _shares()
    for share in shares:
        if gpus and 0 < share.gpus < gpus:
            raise UserError(f"{gpus} GPUs are asked for on each node, and the job has {share.gpus} on {share.name}.")
    # A site may have GPUs that SLURM does not count. A node then counts its own.
    hosts = [
        Host(share.name, share.address, [*share.step, *NODE_COMMAND], share.gpus or None if gpus is None else gpus)
        for share in shares
    ]
    hosts, count = first_of(hosts, nodes)
    last = shares[-1]  # The first has rank 0, which has the most to do.
    busy_gpus = (hosts[-1].gpus or 0) if len(hosts) == len(shares) else 0
    device = f"cuda:{busy_gpus}" if last.gpus > busy_gpus else "cpu"
    return Cluster(hosts, count, on_spare_cores(last.cores, device, last.step), EvaluatorPlace(prefix=last.step))


def _shares() -> list[_Share]:
    job = output_of("scontrol", "--details", "show", "job", os.environ["SLURM_JOB_ID"])
    return [
        _Share(name, address, _count(cores), sum(map(_count, re.findall(r"\bgpu\S*?\(IDX:([\d,-]+)\)", resources))))
        for names, cores, resources in re.findall(r"\sNodes=(\S+) CPU_IDs=(\S+) (.*)", job)
        for name, address in re.findall(
            r"NodeName=(\S+).*? NodeAddr=(\S+)", output_of("scontrol", "--oneliner", "show", "node", names)
        )
    ]


def _count(indices: str) -> int:
    """Of a list such as `0-3,8`."""
    return sum(int(span.rpartition("-")[2]) - int(span.partition("-")[0]) + 1 for span in indices.split(","))
