"""ultralytics, the peer. It is AGPL, so it gets an environment of its own, and is only ever called.

Imported, this prepares that environment and the peer's copy of a dataset. Run there, it does one piece of work.
"""

import json
import os
import sys
import time
from importlib.util import find_spec
from pathlib import Path

ENVIRONMENT = Path(__file__).parent.parent / ".peers" / "ultralytics"
VERSION = "8.4.190"


def is_installed() -> bool:
    return bool(find_spec("ultralytics")) or (ENVIRONMENT / "bin" / "yolo").exists()


def command(work: str, **options: object) -> list[str]:
    from importlib.metadata import version

    from timing import run

    if find_spec("ultralytics"):
        return [sys.executable, __file__, work, json.dumps(options, default=str)]
    if not is_installed():
        run(sys.executable, "-m", "venv", ENVIRONMENT)
        same_torch = [f"{name}=={version(name)}" for name in ("torch", "torchvision")]
        run(
            ENVIRONMENT / "bin/python",
            "-m",
            "pip",
            "install",
            f"ultralytics=={VERSION}",
            "faster-coco-eval",
            "safetensors",
            *("onnx", "onnxruntime", "onnxslim", "openvino", "nncf"),
            *same_torch,
        )
    return [str(ENVIRONMENT / "bin/python"), __file__, work, json.dumps(options, default=str)]


def converted(dataset: Path, folder: Path) -> Path:
    """The same images and boxes as YOLO text files, and the file that describes them. Images are named by position."""
    from pipeline.data.records import CROWD, training_boxes
    from pipeline.data.sources.recognise import read_splits

    for split in [] if folder.exists() else read_splits(dataset):
        images, texts = folder / "images" / split.name, folder / "labels" / split.name
        images.mkdir(parents=True), texts.mkdir(parents=True)
        class_of_category = {category: index for index, category in enumerate(split.labels.category_ids)}
        for position, labels in enumerate(split.labels.images):
            (images / f"{position}.jpg").symlink_to((split.image_dir / labels.file_name).resolve())
            corners, classes = training_boxes(labels, class_of_category)
            relative = corners / ((labels.width, labels.height) * 2)
            rows = [
                f"{kind} {(left + right) / 2} {(top + bottom) / 2} {right - left} {bottom - top}\n"
                for kind, (left, top, right, bottom) in zip(classes, relative, strict=True)
                if kind != CROWD
            ]
            (texts / f"{position}.txt").write_text("".join(rows))
        described = {"path": str(folder), "train": "images/train", "val": "images/val", "names": split.labels.classes}
        (folder / "data.yaml").write_text(json.dumps(described))
    return folder / "data.yaml"


def scores(dataset: Path, folder: Path) -> dict:
    """What the peer's run in this folder found in the `converted` validation images, by our scorer."""
    from pipeline.evaluation.scene import Detection, Scene
    from pipeline.evaluation.scoring import score_scene
    from timing import validation_split

    truth = validation_split(dataset).labels
    found = [
        Detection(
            truth.images[row["image_id"]].image_id,
            truth.category_ids[row["category_id"] - 1],
            row["bbox"],
            row["score"],
        )
        for row in json.loads((folder / "predictions.json").read_text())
    ]
    scored = score_scene(Scene.of(truth, found))
    return {"AP": scored["AP"], "AP50": scored["AP50"]}


def load(model: str, scratch: str):
    """With all the threads: by itself it would leave a core idle."""
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", ORT_DISABLE_TELEMETRY="1", YOLO_CONFIG_DIR=scratch)
    os.environ.setdefault("YOLO_VERBOSE", "false")
    import torch
    from ultralytics import YOLO
    from ultralytics.utils import torch_utils

    torch_utils.NUM_THREADS = len(os.sched_getaffinity(0))
    torch.set_num_threads(torch_utils.NUM_THREADS)
    return YOLO(model)


def save_pretrained(weights: str, out: str, scratch: str) -> None:
    """YOLOv5n's COCO backbone and neck under this release's head, as a file to train from."""
    from safetensors.torch import load_file

    network = load("yolov5n.yaml", scratch)
    tensors = {name: tensor for name, tensor in load_file(weights).items() if not name.startswith("model.24.")}
    unloaded = network.model.load_state_dict(tensors, strict=False)
    assert not unloaded.unexpected_keys and all(name.startswith("model.24.") for name in unloaded.missing_keys)
    network.ckpt = {}
    network.save(out)


def train(model: str, scratch: str, steps: int = 0, every: int = 1, **settings: object) -> None:
    """To the end, with its one validation; or for `steps`, printing a line after `every` so many."""
    import torch

    def step_done(trainer) -> None:
        nonlocal steps
        if (steps := steps - 1) % every == 0:
            print(f"step {trainer.loss.item()}", flush=True)
        if not steps:
            os._exit(0)

    network = load(model, scratch)
    if steps:
        network.add_callback("on_train_batch_end", step_done)
    best = {
        "cache": "ram",
        "val": False,
        "plots": False,
        "deterministic": False,
        "save_json": True,
    }
    if torch.cuda.is_available():  # It refuses bf16 on a CPU.
        best |= {"amp": "bf16", "workers": len(os.sched_getaffinity(0))}
    network.train(**best | settings, nbs=settings["batch"], project=scratch, exist_ok=True)


def validate(model: str, scratch: str, **settings: object) -> None:
    print(load(model, scratch).val(**settings, save_json=True, plots=False, project=scratch).results_dict)


def flops(model: str, scratch: str, imgsz: int) -> None:
    network = load(model, scratch).model
    from ultralytics.utils.torch_utils import get_flops

    print(get_flops(network, imgsz))


def export(model: str, scratch: str, **settings: object) -> None:
    """Prints the path of what it wrote."""
    sys.modules["openvino_telemetry"] = None  # It would report each use.
    network = load(model, scratch)
    if model.endswith(".yaml"):
        network.ckpt = {}
        network.save(saved := f"{scratch}/peer-{Path(model).stem}-{settings['imgsz']}.pt")
        network = load(saved, scratch)
    if settings["format"] == "openvino":
        convert_through_onnx(f"{scratch}/traced.onnx")
    print(network.export(**settings))


def convert_through_onnx(path: str) -> None:
    """Its OpenVINO export needs `torch.jit.trace`, which torch 2.16 lacks."""
    import openvino
    import torch

    def read(_traced, **_options):
        model = openvino.Core().read_model(path)
        for operation in model.get_ops():  # It finds its head's decoding by names of the form module.child/operation.
            modules, _, kind = operation.get_friendly_name().lstrip("/").rpartition("/")
            operation.set_friendly_name(f"{modules.replace('/', '.')}/{kind}")
        return model

    if not hasattr(torch.jit, "trace"):
        torch.jit.trace = lambda model, images, **_: torch.onnx.export(model, images, path, dynamo=False)
        openvino.convert_model = read


def serve_predictions(model: str, scratch: str, photos: list[str], imgsz: int) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    sys.modules["openvino_telemetry"] = None
    network = load(model, scratch)
    for batch in map(int, sys.stdin):
        start = time.perf_counter()
        for first in range(0, len(photos), batch):
            network.predict(photos[first : first + batch], imgsz=imgsz, batch=batch, verbose=False)
        print((time.perf_counter() - start) / len(photos), file=answers, flush=True)


def serve_batches(scratch: str, data: str, batch: int, **settings: object) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    load("yolov3-tiny.yaml", scratch)
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset
    from ultralytics.data.utils import check_det_dataset

    described = check_det_dataset(data)
    samples = build_yolo_dataset(get_cfg(overrides=settings), described["train"], batch, described)
    position = 0
    for steps in map(int, sys.stdin):
        start = time.perf_counter()
        for _ in range(steps):
            samples.collate_fn([samples[(position + lane) % len(samples)] for lane in range(batch)])
            position += batch
        print(time.perf_counter() - start, file=answers, flush=True)


if __name__ == "__main__":
    works = {
        work.__name__: work
        for work in (save_pretrained, train, validate, flops, export, serve_predictions, serve_batches)
    }
    works[sys.argv[1]](**json.loads(sys.argv[2]))
