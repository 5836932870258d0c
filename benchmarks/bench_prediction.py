"""From JPEG files to boxes: `Detector` against ultralytics.

Both networks are untrained, so neither finds anything at the default threshold and NMS costs both next to nothing.
"""

from contextlib import ExitStack
from functools import partial

import peer
from pipeline import Detector
from pipeline.model.builtins import BUILT_INS
from pipeline.model.darknet.parts import split_layers
from pipeline.model.network import Network
from pipeline.store.model_card import ModelCard
from pipeline.store.model_file import save_model
from timing import WITH_PEER, Side, ratios, rounds, seconds, spread, take_turns, workplace

MODELS = {"yolov3": (416, 16), "yolov3-tiny": (320, 64)}  # the size, and how many photographs


def our_detector(name: str, size: int) -> Detector:
    card = ModelCard(
        split_layers(BUILT_INS[name]())[0], list(map(str, range(80))), list(range(80)), (size, size), "letterbox"
    )
    network = Network(card.architecture, card.size)
    network.head.start_from_priors()
    save_model(scratch / f"{name}.safetensors", card, network.state_dict())
    return Detector.load(scratch / f"{name}.safetensors")


def our_seconds(detector: Detector, photos: list[str], batch: int) -> float:
    return seconds(lambda: [detector(photos[first : first + batch]) for first in range(0, len(photos), batch)]) / len(
        photos
    )


dataset, scratch = workplace()
for name, (size, count) in MODELS.items():
    photos, detector = sorted(map(str, dataset.rglob("*.jpg")))[:count], our_detector(name, size)
    with ExitStack() as stack:
        sides = {"ours": partial(our_seconds, detector, photos)}
        if WITH_PEER:
            command = peer.command(
                "serve_predictions", model=f"{name}.yaml", scratch=scratch, photos=photos, imgsz=size
            )
            sides["ultralytics"] = stack.enter_context(Side(*command)).time_once
        for batch in (1, 16):
            timings = take_turns(*(partial(side, batch) for side in sides.values()), rounds=rounds(3), warm_up=2)
            figures = [
                f"{side} {spread([1000 * taken for taken in own], 1)} ms"
                for side, own in zip(sides, timings, strict=True)
            ]
            figures += [ratios(*reversed(timings))] if WITH_PEER else []
            print(f"{name} at {size}, batch {batch}, for each image: {', '.join(figures)}")
