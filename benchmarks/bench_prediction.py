"""From JPEG files to boxes: `Detector` against ultralytics.

Both networks are untrained, so neither finds anything at the default threshold and NMS costs both next to nothing.
"""

from functools import partial

import peer
from pipeline import Detector
from pipeline.model.builtins import BUILT_INS
from pipeline.model.darknet.parts import split_layers
from pipeline.model.network import Network
from pipeline.store.model_card import ModelCard
from pipeline.store.model_file import save_model
from timing import Side, ratios, rounds, seconds, spread, take_turns, workplace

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
    with Side(
        *peer.command("serve_predictions", model=f"{name}.yaml", scratch=scratch, photos=photos, imgsz=size)
    ) as other:
        for batch in (1, 16):
            sides = partial(other.time_once, batch), partial(our_seconds, detector, photos, batch)
            slow, fast = take_turns(*sides, rounds=rounds(3), warm_up=1)
            theirs, ours = (spread([1000 * taken for taken in side], 1) for side in (slow, fast))
            print(
                f"{name} at {size}, batch {batch}: ultralytics {theirs}, ours {ours} ms an image, {ratios(slow, fast)}"
            )
