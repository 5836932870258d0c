"""The user's options for sbatch. Those that ask for resources are for training, and the others for every job."""

import argparse
import re
import shlex
from dataclasses import dataclass

from pipeline.errors import UserError

_RESOURCES = {
    "nodes": ["-N", "--nodes", "-w", "--nodelist"],
    "tasks": ["-n", "--ntasks", "--ntasks-per-node", "--tasks-per-node", "--ntasks-per-gpu", "--ntasks-per-socket"],
    "cores": ["-c", "--cpus-per-task", "--cpus-per-gpu", "--mincpus"],
    "memory": ["--mem", "--mem-per-cpu", "--mem-per-gpu"],
    "total_gpus": ["-G", "--gpus"],
    "gpus": ["--gpus-per-node", "--gpus-per-task", "--gpus-per-socket"],
    "gres": ["--gres", "--tres-per-task"],
    "exclusive": ["--exclusive"],
}


@dataclass(frozen=True)
class SbatchOptions:
    words: list[str]
    resources: dict[str, list[str]]  # the values, by the kinds above
    common: list[str]  # such as the partition, the account and the time limit

    @classmethod
    def parse(cls, text: str) -> "SbatchOptions":
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
        for kind, names in _RESOURCES.items():
            parser.add_argument(*names, dest=kind, action="append", nargs="?", const="")
        try:
            resources, common = parser.parse_known_args(words := shlex.split(text))
        except ValueError as error:
            raise UserError(f"The options for sbatch cannot be read: {error}.") from None
        return cls(words, vars(resources), common)

    def has(self, *kinds: str) -> bool:
        return any(kind in self.resources for kind in kinds)

    @property
    def gpu_kind(self) -> str | None:
        """As `--gres` names it, such as `gpu` or `gpu:a100`, if GPUs are asked for."""
        counts = [f"gpu:{value}" for kind in ("total_gpus", "gpus") for value in self.resources.get(kind, [])]
        for entry in ",".join([*counts, *self.resources.get("gres", [])]).split(","):
            if found := re.fullmatch(r"(?:gres[/:])?(gpu(?::[^:=]+?)??)(?:[:=]\d+)?", entry):
                return found[1]
        return None
