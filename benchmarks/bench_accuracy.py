"""Wall time from scratch to the AP that ultralytics has after 30 epochs, and our AP within five minutes.

Times are those of whole commands, from the dataset as it lies to its AP. One scorer scores both sides.
"""

import json
import statistics
from pathlib import Path

from matplotlib.figure import Figure

import peer
from clutter import write_clutter
from pipeline.data.sources.recognise import read_splits
from pipeline.evaluation.scoring import Detection, score_detections
from pipeline.store.results import run_results
from pipeline.store.run_folder import RunFolder
from timing import IS_SHORT, PHOTOS, YOLOV3, run, seconds, spread, workplace

PEER_EPOCHS, SIZE, BUDGET_SECONDS = 3 if IS_SHORT else 30, 320, 300
OUR_EPOCHS = (1, 2, 3) if IS_SHORT else (4, 6, 8, 10, 13, 16, 20, 25, 30)

Point = tuple[float, float]  # seconds and AP


def peer_point(source: Path, model: str) -> Point:
    data, name = peer.converted(source, scratch / f"{source.name}-yolo"), f"{source.name}-{model}"
    settings = {"data": data, "imgsz": SIZE, "batch": 16, "epochs": PEER_EPOCHS, "close_mosaic": PEER_EPOCHS // 10}
    command = peer.command("train", model=f"{model}.yaml", scratch=scratch, name=name, **settings)
    taken, results = seconds(lambda: run(*command)), scratch / name / "predictions.json"
    truth = next(split.labels for split in read_splits(source) if split.name == "val")
    found = [
        Detection(
            truth.images[row["image_id"]].image_id,
            truth.category_ids[row["category_id"] - 1],
            row["bbox"],
            row["score"],
        )
        for row in (json.loads(results.read_text()) if results.exists() else [])
    ]
    return taken, score_detections(truth, found)["AP"]


def our_point(source: Path, epochs: int, seed: int = 0) -> Point:
    """The AP is the last model's, not that of the best on this split."""
    folder = scratch / f"{source.name}-{epochs}-{seed}"
    settings = [f"data.source={source}", f"data.shards_dir={folder}-shards", f"run.dir={folder}", f"run.seed={seed}"]
    train = [*YOLOV3, "train", "quick", *settings, f"train.epochs={epochs}", "tracking.mode=offline"]
    taken = seconds(lambda: (run(*train), run(*YOLOV3, "eval", folder)))
    results = run_results(RunFolder(folder))
    print(f"  ours, {epochs} epochs, seed {seed}: AP {results[max(results)]['AP']:.3f} in {taken:.0f} s", flush=True)
    return taken, results[max(results)]["AP"]


def race(source: Path, models: list[str]) -> tuple[dict[str, Point], list[Point]]:
    print(source.name)
    theirs, ours = {model: peer_point(source, model) for model in models}, []
    for epochs in OUR_EPOCHS:
        ours.append(our_point(source, epochs))
        if len(ours) > 1 and ours[-1][1] >= max(ap for _, ap in theirs.values()):
            break
    for model, (taken, goal) in theirs.items():
        sooner = next((f"{taken / when:.1f}x sooner" for when, ap in ours if ap >= goal), "not reached")
        print(f"  ultralytics {model}: AP {goal:.3f} in {taken:.0f} s; ours {sooner}", flush=True)
    return theirs, ours


def within_budget(source: Path, ladder: list[Point]) -> Point:
    # The last run's time includes its start-up, so scaling it leaves a margin.
    epochs = int(OUR_EPOCHS[len(ladder) - 1] * BUDGET_SECONDS / ladder[-1][0])
    times, aps = zip(*(our_point(source, epochs, seed) for seed in range(3)), strict=True)
    print(f"  within five minutes: mean AP {statistics.mean(aps):.3f} in {spread(times, 0)} s")
    return statistics.mean(times), statistics.mean(aps)


def plot(races: dict[str, tuple[dict[str, Point], list[Point]]], path: Path) -> None:
    figure = Figure(figsize=(4.6 * len(races), 3.2), layout="constrained")
    for axes, (name, (theirs, ours)) in zip(
        figure.subplots(1, len(races), squeeze=False)[0], races.items(), strict=True
    ):
        axes.plot(*zip(*ours, strict=True), "o-", label="quick, one run a point")
        for model, point in theirs.items():
            axes.plot(*point, "s", color="C1" if model == "yolo26n" else "C2", label=f"ultralytics {model}")
        axes.margins(0.1)
        axes.set(title=name, xlabel="wall time, seconds", ylabel="validation AP", xlim=0, ylim=0)
        axes.legend(loc="lower right")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)
    print(f"The plot is {path}")


dataset, scratch = workplace()
races = {dataset.name: race(dataset, ["yolov3-tiny", "yolo26n"])}
if not IS_SHORT:
    write_clutter(PHOTOS or dataset, scratch / "clutter", {"train": 200, "val": 150})
    races["clutter"] = race(scratch / "clutter", ["yolo26n"])
    races[dataset.name][1].append(within_budget(dataset, races[dataset.name][1]))
plot(races, Path("runs/time-to-ap.png"))
