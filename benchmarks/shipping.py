"""The AP of each way to ship a model, beside `yolov3 eval` on its model file. docs/benchmarks.md has the method."""

import argparse
import contextlib
import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

import pipeline
from pipeline.evaluation.scene import Detection, Scene
from pipeline.evaluation.scoring import score_scene
from pipeline.imaging.images import load_picture
from pipeline.inference.onnx_runtime import open_session
from timing import validation_split

CLIENT = re.findall(r"(?ms)^```python\n(.*?)^```", (Path(__file__).parent.parent / "docs/deployment.md").read_text())[1]


def enlarged(dataset: Path, factor: int) -> Path:
    """Its validation images, as a dataset in the current folder."""
    split, labels = validation_split(dataset), json.loads((dataset / "annotations/instances_val.json").read_text())
    for folder in ("large/val", "large/annotations"):
        Path(folder).mkdir(parents=True)
    for image in labels["images"]:
        image["width"], image["height"] = size = factor * image["width"], factor * image["height"]
        large = Image.open(split.image_dir / image["file_name"]).resize(size, Image.Resampling.BICUBIC)
        large.save(Path("large/val", image["file_name"]), quality=92)
    for label in labels["annotations"]:
        label["bbox"], label["area"] = [factor * number for number in label["bbox"]], factor**2 * label["area"]
    Path("large/annotations/instances_val.json").write_text(json.dumps(labels))
    return Path("large").resolve()


def report(name: str, detect: Callable[[str], np.ndarray], dataset: Path) -> None:
    split = validation_split(dataset)
    found = [
        Detection(image.image_id, split.labels.category_ids[int(kind)], (x, y, right - x, bottom - y), score)
        for image in split.labels.images
        for x, y, right, bottom, score, kind in detect(str(split.image_dir / image.file_name)).tolist()
    ]
    print(f"  {name}: AP {score_scene(Scene.of(split.labels, found))['AP']:.4f}", flush=True)


def compare(dataset: Path) -> None:
    print(dataset.name)
    for name in (model, "model.onnx", "int8.onnx"):
        print(f"  yolov3 eval {Path(name).name}: AP {pipeline.evaluate(name, dataset)['AP']:.4f}", flush=True)
    client, session = {}, open_session(Path("end-to-end.onnx").read_bytes())
    exec(CLIENT, client)
    report("the docs' client", lambda path: client["detect"](path, conf=0.001), dataset)
    report("end to end", lambda path: np.column_stack(session.run(None, {"image": load_picture(path).pixels})), dataset)
    if dataset.name == "large":
        report("with training's faster decoding", with_reduced_decoding, dataset)


def with_reduced_decoding(path: str) -> np.ndarray:
    found = detector((picture := load_picture(path, detector.card.size)).pixels)
    return np.column_stack([found.boxes * (picture.size[0] / found.size[0]), found.scores, found.class_ids])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path)
parser.add_argument("dataset", type=Path, help="in COCO's layout")
parser.add_argument("--enlarge", type=int, help="also score on the validation images, so many times as large")
arguments = parser.parse_args()
model, original = arguments.model.resolve(), arguments.dataset.resolve()
with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
    detector = pipeline.Detector.load(model, conf=0.001, max_detections=100)
    pipeline.export(model, "model.onnx")
    pipeline.export(model, "end-to-end.onnx", end_to_end=True, conf=0.001, max_detections=100)
    pipeline.export(model, "int8.onnx", precision="int8", data=original)
    print(", ".join(f"{path.name} {path.stat().st_size / 1e6:.1f} MB" for path in Path().glob("*.onnx")))
    for dataset in [original] + ([enlarged(original, arguments.enlarge)] if arguments.enlarge else []):
        compare(dataset)
