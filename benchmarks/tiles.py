"""Small objects in large images: AP within a budget, how well the budget holds, and the memory for a 4K image.

Usage: tiles.py DATASET OUT [MINUTES]
"""

import sys
from pathlib import Path

from PIL import Image

from timing import YOLOV3, make_train, timed_with_peak, workplace

(dataset, out), minutes = workplace(), float(sys.argv[3]) if len(sys.argv) > 3 else 5
result = make_train(dataset, folder := out / f"{dataset.name}-tiles", f"train.minutes={minutes}")
print(f"AP {result['AP']:.3f}, AP50 {result['AP50']:.3f}")
print(f"{result['seconds']:.0f} s in all, for a budget of {60 * minutes:.0f} s")

Image.open(min(Path(dataset).rglob("*.jpg"))).resize((3840, 2160)).save(photo := out / "4k.jpg")
taken, peak = timed_with_peak(*YOLOV3, "predict", folder / "models/last.safetensors", photo, "--out", out / "drawn")
print(f"Predicting a 3840x2160 image: {taken:.1f} s, {peak:.0f} MB")
