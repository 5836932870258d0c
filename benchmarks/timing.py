"""What the benchmarks share."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from pipeline.data.sources.recognise import read_splits
from pipeline.filesystem.files import write_json
from pipeline.store.results import run_results
from pipeline.store.run_folder import RunFolder

YOLOV3 = [sys.executable, "-m", "pipeline"]
IS_SHORT = bool(os.environ.get("BENCH_SHORT"))
WITH_PEER = not os.environ.get("BENCH_ALONE")
PHOTOS = Path(os.environ["BENCH_PHOTOS"]) if os.environ.get("BENCH_PHOTOS") else None


def workplace() -> tuple[Path, Path]:
    """The dataset, and a scratch folder that all the benchmarks of a run share."""
    return Path(sys.argv[1]).resolve(), Path(sys.argv[2])


def rounds(full: int) -> int:
    return 2 if IS_SHORT else full


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, then the least and the most."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def ratios(slow: Sequence[float], fast: Sequence[float]) -> str:
    """Round by round, since the two sides take turns and a busy machine slows both."""
    return spread([theirs / ours for theirs, ours in zip(slow, fast, strict=True)]) + "x"


def run(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def timed_with_peak(*command: object) -> tuple[float, float]:
    """A command's seconds and largest megabytes. A go-between starts it, as a child inherits its parent's peak."""
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    start, kilobytes = time.perf_counter(), int(run(sys.executable, "-c", measure, *command))
    return time.perf_counter() - start, kilobytes * 1024 / 1e6


def make_train(dataset: Path, folder: Path, *settings: str, recipe: str = "finetune") -> dict:
    """The seconds of the whole command, sharding included, and the scores of its one model."""
    shutil.rmtree(folder, ignore_errors=True)
    fixed = f"data.shards_dir={folder}/shards", "eval.every_steps=0", "tracking.mode=offline"
    command = *YOLOV3, "run", recipe, f"data.source={dataset}", f"run.dir={folder}", *fixed, *settings
    taken = seconds(lambda: run(*command))
    (result,) = run_results(RunFolder(folder)).values()
    return {"seconds": taken} | {key: result[key] for key in ("AP", "AP50", "per_class")}


def shards_of(dataset: Path, scratch: Path) -> Path:
    run(*YOLOV3, "shard", dataset, out := scratch / f"{dataset.name}-shards")
    return out


def validation_split(dataset: Path):
    return next(split for split in read_splits(dataset) if split.name == "val")


def repeated(dataset: Path, scratch: Path, **counts: int) -> Path:
    """A dataset with so many images in each split, which are links to the validation images of the given one."""
    folder = scratch / "-".join(map(str, ["repeated", *counts.values()]))
    source = validation_split(dataset)
    categories = [
        {"id": kind, "name": name} for kind, name in zip(source.labels.category_ids, source.labels.classes, strict=True)
    ]
    for split, count in counts.items():
        (folder / split).mkdir(parents=True)
        images, annotations = [], []
        for number in range(count):
            labels = source.labels.images[number % len(source.labels.images)]
            (folder / split / f"{number}.jpg").symlink_to((source.image_dir / labels.file_name).resolve())
            images.append({"id": number, "file_name": f"{number}.jpg", "width": labels.width, "height": labels.height})
            for label in labels.annotations:
                annotations.append(msgspec.to_builtins(label) | {"id": len(annotations) + 1, "image_id": number})
        described = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
        write_json(folder / "annotations" / f"instances_{split}.json", described)
    return folder


class Side(subprocess.Popen):
    """A process that does its work once for each line that it reads, and answers with the seconds that it took."""

    def __init__(self, *command: object) -> None:
        super().__init__(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def time_once(self, request: object = "") -> float:
        print(request, file=self.stdin, flush=True)
        return float(self.stdout.readline())


def take_turns(*sides: Callable[[], float], rounds: int, warm_up: int) -> list[tuple[float, ...]]:
    timings = [[side() for side in sides] for _ in range(warm_up + rounds)]
    return list(zip(*timings[warm_up:], strict=True))
