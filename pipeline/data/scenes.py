"""Generated scenes of coloured shapes in COCO's layout, so that a first run needs no download."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from pipeline.filesystem.files import atomic_write, write_json
from pipeline.imaging.images import Size

SHAPES = ("circle", "square", "triangle")


def write_scenes(folder: Path, counts: dict[str, int], size: Size = (160, 128), seed: int = 0) -> None:
    """`counts` gives the number of images in each split."""
    rng = np.random.default_rng(seed)
    categories = [{"id": index + 1, "name": name} for index, name in enumerate(SHAPES)]
    with atomic_write(folder) as draft:
        for split, count in counts.items():
            (draft / split).mkdir(parents=True)
            images: list[dict[str, object]] = []
            annotations: list[dict[str, object]] = []
            for image_id in range(1, count + 1):
                scene, objects = _scene(size, rng)
                scene.save(draft / split / f"{image_id:06d}.jpg", quality=90)
                images.append({"id": image_id, "file_name": f"{image_id:06d}.jpg", "width": size[0], "height": size[1]})
                for shape, bbox in objects:
                    label = {"image_id": image_id, "category_id": shape + 1, "bbox": bbox, "area": bbox[2] * bbox[3]}
                    annotations.append({"id": len(annotations) + 1, **label, "iscrowd": 0})
            labels = {"images": images, "annotations": annotations, "categories": categories}
            write_json(draft / "annotations" / f"instances_{split}.json", labels)


def _scene(size: Size, rng: np.random.Generator) -> tuple[Image.Image, list[tuple[int, list[int]]]]:
    scene = Image.fromarray(rng.integers(0, 110, (4, 5, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(scene)
    taken = np.zeros(size[::-1], bool)
    objects = []
    for _ in range(rng.integers(2, 8)):
        side = round(rng.uniform(0.16, 0.45) * min(size))
        x, y = (int(rng.integers(0, length - side)) for length in size)
        if taken[y : y + side, x : x + side].any():
            continue
        taken[y : y + side, x : x + side] = True
        shape, colour = (
            int(rng.integers(len(SHAPES))),
            tuple(rng.permutation([255, *rng.integers(60, 256, 2)]).tolist()),
        )
        right, bottom = x + side - 1, y + side - 1
        if SHAPES[shape] == "circle":
            pen.ellipse((x, y, right, bottom), colour)
        elif SHAPES[shape] == "square":
            pen.rectangle((x, y, right, bottom), colour)
        else:
            pen.polygon([(x, bottom), (right, bottom), ((x + right) / 2, y)], colour)
        objects.append((shape, [x, y, side, side]))
    return scene, objects
