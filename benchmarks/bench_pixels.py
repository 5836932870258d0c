"""The same grey scenes in four encodings, each trained by a small network with no setting for its pixels."""

import shutil
from pathlib import Path

import cv2
import numpy as np

from pipeline.data.scenes import write_scenes
from timing import make_train, workplace

ENCODINGS = {
    "8 bits": lambda grey: grey,
    "12 bits in 16": lambda grey: grey.astype(np.uint16) * 16,
    "a thermal band": lambda grey: 51_300 + grey.astype(np.uint16) * 3,
    "black on transparency": lambda grey: np.dstack([0 * grey] * 3 + [255 - grey]),
}
SETTINGS = f"model.name={Path(__file__).parent.parent / 'tests/micro.cfg'}", "model.size=96", "train.steps=1000"

_, scratch = workplace()
write_scenes(scenes := scratch / "pixel-scenes", {"train": 400, "val": 200})
for name, encode in ENCODINGS.items():
    dataset = shutil.copytree(scenes, scratch / name)
    for path in dataset.glob("*/*.jpg"):
        path.write_bytes(cv2.imencode(".png", encode(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)))[1].tobytes())
    print(f"{name}: AP {make_train(dataset, scratch / f'{name} run', *SETTINGS, recipe='quick')['AP']:.3f}")
