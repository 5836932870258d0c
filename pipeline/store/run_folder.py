"""The layout of a run folder, and the rule that it holds one experiment, trained by one job at a time."""

import importlib.metadata
import platform
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

import pipeline
from pipeline.config.load import PROVENANCE, load_config, read_yaml, to_yaml
from pipeline.config.schema import Config, settings
from pipeline.errors import UserError
from pipeline.filesystem.files import file_sha256, fingerprint, remove_drafts, require_version, write_bytes
from pipeline.filesystem.locks import is_locked, locked
from pipeline.store.model_card import SUFFIX

VERSION = 2
_LIBRARIES = ("torch", "torchvision", "timm", "webdataset", "numpy", "pillow", "omegaconf", "wandb", "hotcoco")


class Provenance(msgspec.Struct):
    version: int
    run_id: str
    total_steps: int
    code: str
    libraries: dict[str, str]
    inputs: dict[str, str]  # for each setting that names a file or folder, a hash of what it held
    network: str = ""  # in words
    chosen: dict[str, str] = {}  # for each setting that was chosen for the user, the reason


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints_dir(self) -> Path:
        return self.path / "checkpoints"

    @property
    def models_dir(self) -> Path:
        return self.path / "models"

    @property
    def batch_picture(self) -> Path:
        return self.path / "batch.jpg"

    @property
    def report_file(self) -> Path:
        return self.path / "report.html"

    @property
    def trainer_lock(self) -> Path:
        return self.path / ".trainer.lock"

    @property
    def reporter_lock(self) -> Path:
        """Held by the evaluator that chooses the best model, writes the report and logs to W&B."""
        return self.path / ".reporter.lock"

    def scorer_lock(self, step: int) -> Path:
        return self.path / "eval" / f".step-{step}.lock"

    def state(self, total_steps: int) -> Literal["training", "finished", "stopped"]:
        if is_locked(self.trainer_lock):
            return "training"
        return "finished" if self.model_file(total_steps).exists() else "stopped"

    def model_file(self, name: int | str) -> Path:
        """By step, or "last" or "best"."""
        return self.models_dir / (f"step-{name}{SUFFIX}" if isinstance(name, int) else f"{name}{SUFFIX}")

    def result_dir(self, step: int) -> Path:
        return self.path / "eval" / f"step-{step}"

    def model_steps(self) -> list[int]:
        return steps_in(self.models_dir, SUFFIX)

    def has_results(self) -> bool:
        return any(any(folder.glob("[!.]*")) for folder in (self.checkpoints_dir, self.models_dir))

    def read_config(self) -> tuple[Config, Provenance]:
        if not self.config_file.is_file():
            raise UserError(f"{self.path} has no config.yaml, so it is not a run. Name a run folder or a model file.")
        try:
            recorded = read_yaml(self.config_file)[PROVENANCE]
            require_version(recorded["version"], VERSION, self.config_file)
            provenance = msgspec.convert(recorded, Provenance)
        except (KeyError, TypeError, msgspec.ValidationError):
            raise UserError(f"{self.config_file} was not written by a run. Choose another run folder.") from None
        # Version 1 had no tiles.
        return load_config(str(self.config_file), ["model.tile_scale=0"] * (provenance.version == 1)), provenance

    def check_resumable(self, config: Config, inputs: dict[str, str]) -> Provenance | None:
        """Refuse to mix this experiment with another one here. Gives the record of the run that it continues."""
        has_results = self.has_results()
        if not (self.config_file.exists() or has_results or self.metrics_file.exists()):
            return None
        earlier_config, provenance = self.read_config()
        before, now = identity(earlier_config, provenance.inputs), identity(config, inputs)
        changes = [f"\n  {key}: {before.get(key)} -> {now[key]}" for key in now if before.get(key) != now[key]]
        if changes and has_results:
            raise UserError(
                f"{self.path} holds a run with other settings or data:{''.join(changes)}\nRestore them to resume it, "
                f"or choose another run.dir. To train on from its weights, add model.weights={self.model_file('last')}."
            )
        return None if changes else provenance

    @contextmanager
    def held(self, wait: bool) -> Iterator[None]:
        """Become this run's one trainer."""
        with locked(self.trainer_lock, wait) as held:
            if not held:
                raise UserError(f"Another trainer is running in {self.path}. Stop it, or choose another run.dir.")
            remove_drafts(self.checkpoints_dir)
            with locked(self.reporter_lock, wait=False) as no_reporter:
                if no_reporter:  # It may be writing the best model or the report.
                    remove_drafts(self.path)
                    remove_drafts(self.models_dir)
            yield

    def record(
        self, config: Config, inputs: dict[str, str], total_steps: int, network: str, chosen: dict[str, str]
    ) -> Provenance:
        """Write config.yaml. Only the holder of the run may."""
        earlier = self.check_resumable(config, inputs)
        run_id, chosen = (earlier.run_id, earlier.chosen) if earlier else (f"r{uuid.uuid4().hex[:11]}", chosen)
        provenance = Provenance(
            VERSION, run_id, total_steps, code_version(), _library_versions(), inputs, network, chosen
        )
        write_bytes(self.config_file, to_yaml(config, msgspec.to_builtins(provenance)).encode())
        return provenance

    def forget_result(self, step: int) -> None:
        shutil.rmtree(self.result_dir(step), ignore_errors=True)


def identity(config: Config, inputs: dict[str, str]) -> dict[str, Any]:
    """What makes an experiment this one: the settings that are not free, with content in place of paths."""
    return {key: value for key, value, declared in settings(config) if not declared.metadata["free"]} | inputs


def content_name(digest: str) -> str:
    return f"content {digest[:16]}"


def steps_in(folder: Path, suffix: str = "") -> list[int]:
    """The N of each step-N in a folder, in rising order."""
    names = (re.fullmatch(rf"step-(\d+){re.escape(suffix)}", path.name) for path in folder.glob("step-*"))
    return sorted(int(name[1]) for name in names if name)


def code_version() -> str:
    """The release and a hash of the source, which tells edited checkouts apart and needs no git."""
    sources = sorted(Path(pipeline.__file__).parent.rglob("*.py"))
    return f"{pipeline.__version__}+{fingerprint([file_sha256(path) for path in sources])[:12]}"


def _library_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in _LIBRARIES}
