"""The layout of a run folder, and the rule that it holds one experiment, trained by one job at a time."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from pipeline.config.load import PROVENANCE, load_config, read_yaml, to_yaml
from pipeline.config.schema import Config, settings
from pipeline.errors import UserError
from pipeline.filesystem.buckets import BucketPath, Place
from pipeline.filesystem.files import read_json, require_version, write_bytes
from pipeline.filesystem.folders import remove_drafts, remove_folder
from pipeline.filesystem.locks import is_locked, locked
from pipeline.store.model_card import SUFFIX
from pipeline.store.provenance import VERSION, Provenance

# It lies among the checkpoints until there is one, and so tells an early kill from their deletion.
NO_CHECKPOINT_YET = ".none-yet"
CHECKPOINT_RECORD, METRICS = "checkpoint.json", "metrics.json"  # Each is written last, and makes its folder count.


class HeldOutImage(msgspec.Struct):
    image_id: int | str
    file_name: str
    position: int | None = None  # in the shards; version 1 held out the last images, and did not record it


@dataclass(frozen=True)
class RunFolder:
    path: Place
    variant: str = ""  # names the results of other settings than the run's own

    @property
    def is_remote(self) -> bool:
        return isinstance(self.path, BucketPath)

    @property
    def logs_dir(self) -> Place:
        return self.path / "logs"

    @property
    def config_file(self) -> Place:
        return self.path / "config.yaml"

    @property
    def metrics_file(self) -> Place:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints_dir(self) -> Place:
        return self.path / "checkpoints"

    @property
    def models_dir(self) -> Place:
        return self.path / "models"

    @property
    def holdout_file(self) -> Place:
        return self.path / "holdout.json"

    @property
    def outcome_file(self) -> Place:
        """How the last trainer ended, if it could say."""
        return self.path / ".outcome"

    @property
    def batch_picture(self) -> Place:
        return self.path / "batch.jpg"

    @property
    def report_file(self) -> Place:
        return self.path / "report.html"

    @property
    def trainer_lock(self) -> Place:
        return self.path / ".trainer.lock"

    @property
    def reporter_lock(self) -> Place:
        """Held by the evaluator that chooses the best model, writes the report and logs to W&B."""
        return self.path / ".reporter.lock"

    def scorer_lock(self, step: int) -> Place:
        return self.path / "eval" / self.variant / f".step-{step}.lock"

    def state(self, total_steps: int) -> Literal["training", "finished", "stopped"]:
        if is_locked(self.trainer_lock):
            return "training"
        return "finished" if self.model_file(total_steps).exists() else "stopped"

    def model_file(self, name: int | str) -> Place:
        """By step, or "last" or "best"."""
        return self.models_dir / (f"step-{name}{SUFFIX}" if isinstance(name, int) else f"{name}{SUFFIX}")

    def result_dir(self, step: int) -> Place:
        return self.path / "eval" / self.variant / f"step-{step}"

    def model_steps(self) -> list[int]:
        return steps_in(self.models_dir, SUFFIX)

    def model_times(self) -> dict[int, float]:
        return {step: path.stat().st_mtime for step, path in by_step(self.models_dir, SUFFIX).items()}

    def has_results(self) -> bool:
        return any(any(folder.glob("[!.]*")) for folder in (self.checkpoints_dir, self.models_dir))

    def has_lost_checkpoints(self) -> bool:
        none_yet = (self.checkpoints_dir / NO_CHECKPOINT_YET).exists()
        return bool(self.model_steps()) and not steps_in(self.checkpoints_dir) and not none_yet

    def held_out_positions(self) -> list[int]:
        """Empty for a run of version 1."""
        images = read_json(self.holdout_file, list[HeldOutImage], "a list of held-out images")
        return [image.position for image in images if image.position is not None]

    def read_config(self) -> tuple[Config, Provenance]:
        if not self.config_file.is_file():
            raise UserError(f"{self.path} has no config.yaml, so it is not a run. Name a run folder or a model file.")
        try:
            recorded = read_yaml(self.config_file)[PROVENANCE]
            require_version(recorded["version"], VERSION, self.config_file)
            provenance = msgspec.convert(recorded, Provenance)
        except (KeyError, TypeError, msgspec.ValidationError):
            raise UserError(f"{self.config_file} was not written by a run. Choose another run folder.") from None
        return load_config(str(self.config_file), will_import=False), provenance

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
        if self.has_lost_checkpoints() and not self.model_file(provenance.total_steps).exists():
            raise UserError(
                f"{self.path} is unfinished and has no checkpoint left, so it cannot resume. Restore its checkpoints, "
                f"or choose another run.dir. To train on from its weights, add model.weights={self.model_file('last')}."
            )
        return None if changes else provenance

    @contextmanager
    def held(self, wait: bool) -> Iterator[None]:
        """Become this run's one trainer."""
        with locked(self.trainer_lock, wait) as held:
            if not held:
                raise UserError(f"Another trainer is running in {self.path}. Stop it, or choose another run.dir.")
            remove_drafts(self.checkpoints_dir, CHECKPOINT_RECORD)
            if not self.is_remote:  # There a single file is never left half written.
                with locked(self.reporter_lock, wait=False) as no_reporter:
                    if no_reporter:  # It may be writing the best model or the report.
                        remove_drafts(self.path)
                        remove_drafts(self.models_dir)
            yield

    def record(self, config: Config, new: Provenance, steps_done: int) -> Provenance:
        """Write config.yaml. Only the holder of the run may."""
        earlier = self.check_resumable(config, new.inputs)
        provenance = earlier.continued_by(new, steps_done) if earlier else new
        write_bytes(self.config_file, to_yaml(config, msgspec.to_builtins(provenance)).encode())
        if not steps_done:
            write_bytes(self.checkpoints_dir / NO_CHECKPOINT_YET, b"")
        return provenance

    def forget_result(self, step: int) -> None:
        remove_folder(self.result_dir(step), METRICS)


def identity(config: Config, inputs: dict[str, str]) -> dict[str, Any]:
    """What makes an experiment this one: the settings that are not free, with content in place of paths."""
    return {key: value for key, value, declared in settings(config) if not declared.metadata["free"]} | inputs


def content_name(digest: str) -> str:
    return f"content {digest[:16]}"


def steps_in(folder: Place, suffix: str = "") -> list[int]:
    """The N of each step-N in a folder, in rising order."""
    return list(by_step(folder, suffix))


def by_step(folder: Place, suffix: str) -> dict[int, Place]:
    names = ((re.fullmatch(rf"step-(\d+){re.escape(suffix)}", path.name), path) for path in folder.glob("step-*"))
    return dict(sorted(((int(name[1]), path) for name, path in names if name), key=lambda pair: pair[0]))
