"""From JPEG files to boxes: each of our ways against each of ultralytics'.

Both networks are untrained, so neither finds anything at the default threshold and NMS costs both next to nothing.
"""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

import peer
import pipeline
from pipeline.model.builtins import BUILT_INS
from pipeline.model.darknet.parts import split_layers
from pipeline.model.network import Network
from pipeline.store.model_card import ModelCard
from pipeline.store.model_file import save_model
from timing import (
    IS_SHORT,
    WITH_PEER,
    Side,
    ratios,
    repeated,
    rounds,
    run,
    seconds,
    shards_of,
    spread,
    take_turns,
    validation_split,
    workplace,
)

MODELS = {"yolov3": (416, 4), "yolov3-tiny": (320, 24)}  # the size, and how many photographs
WITH_EXPORTS = not (IS_SHORT or torch.cuda.is_available())
PEER_EXPORTS = {
    "ONNX": {"format": "onnx"},
    "OpenVINO": {"format": "openvino"},
    "OpenVINO int8": {"format": "openvino", "quantize": 8},
}


def our_files(name: str, size: int) -> dict[str, Path]:
    classes = [*validation_split(dataset).labels.classes, *(f"class {index}" for index in range(80))][:80]
    card = ModelCard(split_layers(BUILT_INS[name]())[0], classes, list(range(80)), (size, size), "letterbox")
    network = Network(card.architecture, card.size)
    network.head.start_from_priors()
    save_model(model := scratch / f"{name}.safetensors", card, network.state_dict())
    if not WITH_EXPORTS:
        return {"ours": model}
    small = pipeline.export(model, scratch / f"{name}.onnx", precision="int8", data=shards_of(few_images, scratch))
    return {"ours": model, "ours, int8": small}


def peer_files(name: str, size: int) -> dict[str, str]:
    files, data = {"ultralytics": f"{name}.yaml"}, peer.converted(few_images, scratch / "few-yolo")
    for kind, settings in PEER_EXPORTS.items() if WITH_EXPORTS else ():
        settings = settings | ({"data": data} if "quantize" in settings else {})
        command = peer.command("export", model=f"{name}.yaml", scratch=scratch, imgsz=size, **settings)
        files[f"ultralytics, {kind}"] = run(*command).splitlines()[-1]
    return files


def our_seconds(detector: pipeline.Detector, photos: list[str], batch: int) -> float:
    batches = [photos[first : first + batch] for first in range(0, len(photos), batch)]
    return seconds(lambda: list(map(detector, batches))) / len(photos)


dataset, scratch = workplace()
few_images = repeated(dataset, scratch, train=8, val=4)
for name, (size, count) in MODELS.items():
    photos = sorted(map(str, dataset.rglob("*.jpg")))[: count if WITH_EXPORTS else 16]
    with ExitStack() as stack:
        sides = {
            side: partial(our_seconds, pipeline.Detector.load(file), photos)
            for side, file in our_files(name, size).items()
        }
        for side, file in peer_files(name, size).items() if WITH_PEER else ():
            command = peer.command("serve_predictions", model=file, scratch=scratch, photos=photos, imgsz=size)
            sides[side] = stack.enter_context(Side(*command)).time_once
        for batch in (1,) if WITH_EXPORTS else (1, 16):  # The peer's exports take one image.
            taken = take_turns(*(partial(side, batch) for side in sides.values()), rounds=rounds(3), warm_up=2)
            timings = dict(zip(sides, taken, strict=True))
            print(f"{name} at {size}, batch {batch}, for each image:")
            for side, own in timings.items():
                print(f"  {side}: {spread([1000 * each for each in own], 1)} ms")
            if WITH_PEER:
                slow, fast = (
                    min((timings[side] for side in sides if side.startswith(who)), key=sum) for who in ("ultra", "ours")
                )
                print(f"  fastest against fastest: {ratios(slow, fast)}")
