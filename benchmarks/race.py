"""Fine-tuning against ultralytics from COCO weights, as whole commands. docs/benchmarks.md has the method.

Each run is added to OUT/runs.json as it ends, and a second call goes on from there.
"""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

import peer
from pipeline import Detector
from timing import Side, make_train, ratios, run, seconds, spread, take_turns, validation_split

PEER_SIZE = 320
CLOSE_MARGIN, SEEDS = 0.03, 3  # Two sides that are this close run this many seeds.
SAFETY = 0.98  # of a budget, since the machine's speed drifts
OUR_SIDES = {"half": ("finetune", 0.5), "full": ("finetune", 1), "quick": ("quick", 1)}  # recipe and share of the time


class Race:
    def __init__(self, dataset: Path, epochs: int, weights: Path, out: Path) -> None:
        self.dataset, self.epochs, self.weights, self.out = dataset, epochs, weights, out

    def runs(self, side: str) -> list[dict]:
        return self._record().get(self.dataset.name, {}).get(side, [])

    def mean(self, side: str, figure: str = "AP") -> float:
        return statistics.mean(result[figure] for result in self.runs(side))

    def run_seeds(self, side: str, count: int) -> None:
        for seed in range(len(self.runs(side)), count):
            folder = self.out / f"{self.dataset.name}-{side}-{seed}"
            result = self._peer(folder, seed) if side == "peer" else self._ours(side, folder, seed)
            record = self._record()
            record.setdefault(self.dataset.name, {}).setdefault(side, []).append(result)
            (self.out / "runs.json").write_text(json.dumps(record, indent=1))
            print(f"  {folder.name}: AP {result['AP']:.3f} in {result['seconds']:.0f} s", flush=True)

    def compare(self, ours: str, other: str) -> None:
        for side in (other, ours):
            self.run_seeds(side, 1)
        if abs(self.runs(ours)[0]["AP"] - self.runs(other)[0]["AP"]) < CLOSE_MARGIN:
            for side in (other, ours):
                self.run_seeds(side, arguments.seeds)

    def time_prediction(self, side: str) -> None:
        """With the trained models, so that NMS has work to do."""
        split = validation_split(self.dataset)
        photos = [str(split.image_dir / image.file_name) for image in split.labels.images[:64]]
        detector = Detector.load(self.out / f"{self.dataset.name}-{side}-0/models/last.safetensors")
        model = self.out / f"{self.dataset.name}-peer-0/weights/last.pt"

        def ours() -> float:
            return seconds(lambda: [detector(photo) for photo in photos]) / len(photos)

        command = peer.command("serve_predictions", model=model, scratch=self.out, photos=photos, imgsz=PEER_SIZE)
        with Side(*command) as other:
            slow, fast = take_turns(partial(other.time_once, 1), ours, rounds=3, warm_up=1)
        theirs, own = (spread([1000 * taken for taken in timings], 1) for timings in (slow, fast))
        print(f"  JPEG to boxes: peer {theirs} ms, ours at {detector.card.size} {own} ms, {ratios(slow, fast)}")

    def _ours(self, side: str, folder: Path, seed: int) -> dict:
        if side == "start-up":  # What a command takes beside its steps: sharding, starting and evaluating.
            return make_train(self.dataset, folder, "train.steps=1")
        self.run_seeds("start-up", 1)
        self.run_seeds("peer", seed + 1)
        recipe, share = OUR_SIDES[side]
        # The same seed's run of the peer is the nearest in time, on a machine whose speed drifts.
        budget = SAFETY * share * self.runs("peer")[seed]["seconds"] - self.mean("start-up", "seconds")
        return make_train(self.dataset, folder, f"train.minutes={budget / 60:.3f}", f"run.seed={seed}", recipe=recipe)

    def _peer(self, folder: Path, seed: int) -> dict:
        start = self.out / "coco-start.pt"  # Under one of its own models' names, it would download that model.
        if not start.exists():
            run(*peer.command("save_pretrained", weights=self.weights, out=start, scratch=self.out))
        settings = {"imgsz": PEER_SIZE, "batch": 16, "epochs": self.epochs, "close_mosaic": 2, "seed": seed}
        data = peer.converted(self.dataset, self.out / f"{self.dataset.name}-yolo")
        command = peer.command("train", model=start, scratch=self.out, name=folder.name, data=data, **settings)
        return {"seconds": seconds(lambda: run(*command))} | peer.scores(self.dataset, folder)

    def _record(self) -> dict:
        return json.loads(path.read_text()) if (path := self.out / "runs.json").exists() else {}


def plot(races: list[Race], path: Path) -> None:
    figure = Figure(figsize=(2.9 * len(races), 3.1), layout="constrained")
    lines = {
        "finetune": (("half", "full"), "o-"),
        "ultralytics, from COCO": (("peer",), "s"),
        "quick": (("quick",), "^"),
    }
    for axes, race in zip(figure.subplots(1, len(races), squeeze=False)[0], races, strict=True):
        for label, (sides, style) in lines.items():
            points = [(race.mean(side, "seconds"), race.mean(side)) for side in sides if race.runs(side)]
            if points:
                axes.plot(*zip(*points, strict=True), style, label=label)
        axes.set(
            title=race.dataset.name,
            xlabel="wall time, seconds",
            xlim=(0, 1.15 * race.mean("peer", "seconds")),
            ylim=(0, 0.8),
        )
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("validation AP")
    figure.axes[0].legend(loc="lower left")
    figure.savefig(path, dpi=100)
    print(f"The plot is {path}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("weights", type=Path, help="YOLOv5n's COCO tensors, as safetensors")
parser.add_argument("out", type=Path)
parser.add_argument("datasets", nargs="+", metavar="DIR:EPOCHS", help="in COCO's layout, with the peer's epochs")
parser.add_argument("--sides", nargs="+", choices=OUR_SIDES, default=list(OUR_SIDES))
parser.add_argument("--seeds", type=int, default=SEEDS, help="for sides that are close")
arguments = parser.parse_args()
arguments.out.mkdir(parents=True, exist_ok=True)
races = []
for entry in arguments.datasets:
    folder, _, epochs = entry.rpartition(":")
    races.append(
        race := Race(Path(folder).resolve(), int(epochs), arguments.weights.resolve(), arguments.out.resolve())
    )
    print(race.dataset.name)
    for side in arguments.sides:
        race.compare(*(("full", "quick") if side == "quick" else (side, "peer")))
    for side in filter(race.runs, ["peer", *OUR_SIDES]):
        aps = ", ".join(f"{result['AP']:.3f}" for result in race.runs(side))
        print(f"  {side}: AP {race.mean(side):.3f} ({aps}) in {race.mean(side, 'seconds'):.0f} s")
    for side in ("full", "half"):
        if (arguments.out / f"{race.dataset.name}-{side}-0").exists():
            race.time_prediction(side)
            break
plot(races, arguments.out / "time-to-ap.png")
