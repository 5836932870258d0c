"""From JPEG files to boxes: `Detector` against ultralytics, which gets an environment of its own.

Both networks are untrained, so neither finds anything at the default threshold and NMS costs both next to nothing.
"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

PEER = Path(__file__).parent.parent / ".peers" / "ultralytics"
PEER_VERSION = "8.4.190"
MODELS = {"yolov3": 416, "yolov3-tiny": 320}
PHOTOS, ROUNDS = 32, 5


def our_predictor(name: str, scratch: Path) -> Callable[[list[str]], object]:
    from pipeline import Detector
    from pipeline.model.builtins import BUILT_INS
    from pipeline.model.graph import Network
    from pipeline.store.model_card import ModelCard
    from pipeline.store.model_file import save_model

    card = ModelCard(BUILT_INS[name](), list(map(str, range(80))), list(range(80)), (MODELS[name],) * 2, "letterbox")
    network = Network(card.layers, card.size)
    network.start_from_priors()
    save_model(scratch / f"{name}.safetensors", card, network.state_dict())
    return Detector.load(scratch / f"{name}.safetensors")


def peer_predictor(name: str, scratch: Path) -> Callable[[list[str]], object]:
    os.environ.update(YOLO_OFFLINE="true", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=str(scratch))
    import torch
    from ultralytics import YOLO
    from ultralytics.utils import torch_utils

    torch_utils.NUM_THREADS = len(os.sched_getaffinity(0))  # It would leave a core idle.
    torch.set_num_threads(torch_utils.NUM_THREADS)
    model = YOLO(f"{name}.yaml")
    return lambda paths: model.predict(paths, imgsz=MODELS[name], batch=len(paths), verbose=False)


def serve(side: str, name: str, dataset: Path, scratch: Path) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    predict = (our_predictor if side == "ours" else peer_predictor)(name, scratch)
    photos = sorted(map(str, dataset.rglob("*.jpg")))[:PHOTOS]
    for batch in map(int, sys.stdin):
        start = time.perf_counter()
        for first in range(0, len(photos), batch):
            predict(photos[first : first + batch])
        print((time.perf_counter() - start) / len(photos), file=answers, flush=True)


def peer_python() -> Path:
    from importlib.metadata import version

    from timing import run

    if not (PEER / "bin" / "yolo").exists():
        run(sys.executable, "-m", "venv", PEER)
        same_torch = [f"{name}=={version(name)}" for name in ("torch", "torchvision")]
        run(PEER / "bin" / "python", "-m", "pip", "install", f"ultralytics=={PEER_VERSION}", *same_torch)
    return PEER / "bin" / "python"


def main(dataset: Path, scratch: Path) -> None:
    from timing import Side, ratios, spread, take_turns

    for name, size in MODELS.items():
        arguments = name, dataset, scratch
        with (
            Side(peer_python(), __file__, "peer", *arguments) as peer,
            Side(sys.executable, __file__, "ours", *arguments) as ours,
        ):
            for batch in (1, 16):
                slow, fast = take_turns(peer, ours, rounds=ROUNDS, warm_up=1, request=str(batch))
                theirs_ms, ours_ms = (spread([1000 * taken for taken in side], 1) for side in (slow, fast))
                case = f"{name} at {size}, batch {batch}"
                print(f"{case}: ultralytics {theirs_ms}, ours {ours_ms} ms an image, {ratios(slow, fast)}")


if __name__ == "__main__":
    if sys.argv[1] in ("peer", "ours"):
        serve(sys.argv[1], sys.argv[2], *map(Path, sys.argv[3:]))
    else:
        main(*map(Path, sys.argv[1:]))
