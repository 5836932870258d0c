"""What a run's config.yaml says beside its settings: its inputs, and the code that trained each stretch of steps."""

import importlib.metadata
import logging
import platform
import sys
import uuid
from pathlib import Path

import msgspec
from msgspec.structs import replace

import pipeline
from pipeline.config.plugins import module_of
from pipeline.config.schema import Config
from pipeline.filesystem.files import file_sha256, fingerprint

logger = logging.getLogger(__name__)

VERSION = 2
_LIBRARIES = ("torch", "torchvision", "timm", "webdataset", "numpy", "pillow", "omegaconf", "wandb", "hotcoco")


class Stretch(msgspec.Struct):
    after_step: int
    code: str
    libraries: dict[str, str]  # with a hash for each of the user's own modules


class Provenance(msgspec.Struct):
    version: int
    run_id: str
    total_steps: int
    code: str  # at the first step, as are the libraries
    libraries: dict[str, str]
    inputs: dict[str, str]  # for each setting that names a file or folder, a hash of what it held
    network: str = ""  # in words
    chosen: dict[str, str] = {}  # for each setting that was chosen for the user, the reason
    later_code: list[Stretch] = []

    def continued_by(self, new: "Provenance", steps_done: int) -> "Provenance":
        """The record once today's code takes over. It says so if that is other code."""
        if not steps_done:
            return replace(new, run_id=self.run_id, chosen=self.chosen)
        later = [stretch for stretch in self.later_code if stretch.after_step < steps_done]
        last = later[-1] if later else self
        before, now = ({"code": side.code} | side.libraries for side in (last, new))
        if changes := ", ".join(
            f"{name} {before[name]} -> {now[name]}" for name in now if now[name] != before.get(name, now[name])
        ):
            if steps_done < self.total_steps:
                logger.warning(f"The steps after {steps_done} are trained with other code: {changes}.")
                later.append(Stretch(steps_done, new.code, new.libraries))
            else:
                logger.warning(f"This run was trained with other code: {changes}. To train anew, give another run.dir.")
        return replace(self, version=VERSION, network=self.network or new.network, later_code=later)


def new_provenance(
    config: Config, inputs: dict[str, str], total_steps: int, network: str, chosen: dict[str, str], run_id: str = ""
) -> Provenance:
    versions = {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in _LIBRARIES}
    for module in map(module_of, config.import_paths):
        if source := getattr(sys.modules.get(module), "__file__", None):
            versions[module] = file_sha256(Path(source))[:12]
    run_id = run_id or f"r{uuid.uuid4().hex[:11]}"
    return Provenance(VERSION, run_id, total_steps, code_version(), versions, inputs, network, chosen)


def code_version() -> str:
    """The release and a hash of the source, which tells edited checkouts apart and needs no git."""
    sources = sorted(Path(pipeline.__file__).parent.rglob("*.py"))
    return f"{pipeline.__version__}+{fingerprint([file_sha256(path) for path in sources])[:12]}"
