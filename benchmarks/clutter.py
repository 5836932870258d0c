"""A dataset unlike BCCD: a few small signs of eight kinds, at any angle, on crops of natural photographs."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from pipeline.files import write_json

SIZE, SIDES, OVERSAMPLING = (640, 480), (28, 110), 3
KINDS = ("disc", "ring", "square", "frame", "triangle", "star", "cross", "crescent")


def write_clutter(photographs: Path, folder: Path, counts: dict[str, int], seed: int = 0) -> None:
    """COCO's layout. The splits share no photograph."""
    rng, photos = np.random.default_rng(seed), sorted(photographs.rglob("*.jpg"))
    categories = [{"id": kind + 1, "name": name} for kind, name in enumerate(KINDS)]
    for offset, (split, count) in enumerate(counts.items()):
        (folder / split).mkdir(parents=True)
        images, annotations = [], []
        for image_id in range(1, count + 1):
            with Image.open(rng.choice(photos[offset :: len(counts)])) as photo:
                scene = ImageOps.fit(photo.convert("RGB"), SIZE, bleed=rng.uniform(0, 0.2), centering=rng.random(2))
            for kind in rng.integers(len(KINDS), size=rng.integers(1, 6)).tolist():
                mask = outline(KINDS[kind], round(math.exp(rng.uniform(*np.log(SIDES)))), rng)
                x, y = (int(rng.integers(length - side)) for length, side in zip(SIZE, mask.size, strict=True))
                scene.paste(tuple(rng.permutation([255, 0, rng.integers(256)]).tolist()), (x, y), mask)
                label = {"image_id": image_id, "category_id": kind + 1, "bbox": [x, y, *mask.size], "iscrowd": 0}
                annotations.append({"id": len(annotations) + 1, "area": math.prod(mask.size), **label})
            scene.save(folder / split / f"{image_id}.jpg", quality=90)
            images.append({"id": image_id, "file_name": f"{image_id}.jpg", "width": SIZE[0], "height": SIZE[1]})
        labels = {"images": images, "annotations": annotations, "categories": categories}
        write_json(folder / "annotations" / f"instances_{split}.json", labels)


def outline(kind: str, side: int, rng: np.random.Generator) -> Image.Image:
    full = side * OVERSAMPLING
    mask = Image.new("L", (full, full))
    pen, whole, third = ImageDraw.Draw(mask), (0, 0, full - 1, full - 1), full // 3
    if kind in ("disc", "ring", "crescent"):
        pen.ellipse(whole, 255)
        if kind != "disc":
            pen.circle((full / 2 + third * (kind == "crescent"), full / 2), full * (0.3 if kind == "ring" else 0.4), 0)
    elif kind in ("square", "frame"):
        pen.rectangle(whole, 255 * (kind == "square"), 255, full // 5)
    elif kind == "cross":
        pen.rectangle((third, 0, 2 * third, full), 255)
        pen.rectangle((0, third, full, 2 * third), 255)
    else:
        radii = np.array([0.5, 0.2] * 5 if kind == "star" else [0.5] * 3)
        angles = np.linspace(0, 2 * math.pi, len(radii), endpoint=False)
        pen.polygon((full * (0.5 + radii * [np.cos(angles), np.sin(angles)])).T.flatten().tolist(), 255)
    mask = mask.resize((full, round(full * rng.uniform(0.7, 1)))).rotate(rng.uniform(0, 360), expand=True)
    return mask.crop(mask.getbbox()).reduce(OVERSAMPLING)
