"""Matching a model's classes with a dataset's."""

import re
from collections import Counter

# Darknet's coco.names has Pascal VOC's words for these. Its other two differ only in a space.
_DARKNET_SPELLINGS = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}


def match_classes(model: list[str], dataset: list[str]) -> list[int] | None:
    """Each of the model's classes' index in the dataset: by name, or by order if one side has no names."""
    if len(model) != len(dataset):
        return None
    by_name = {known: index for index, known in shared_classes(model, dataset).items()}
    if len(by_name) == len(model):
        return [by_name[known] for known in range(len(model))]
    same_order = list(map(_plain, model)) == list(map(_plain, dataset))
    return list(range(len(model))) if same_order or _is_unnamed(model) != _is_unnamed(dataset) else None


def shared_classes(model: list[str], dataset: list[str]) -> dict[int, int]:
    """For each of the dataset's classes whose name the model has once, its index there. An exact name comes first."""
    shared: dict[int, int] = {}
    for spelt in (_plain, str):
        names = list(map(spelt, model))
        counts, position = Counter(names), {name: index for index, name in enumerate(names)}
        shared |= {index: position[name] for index, name in enumerate(map(spelt, dataset)) if counts[name] == 1}
    return shared


def _plain(name: str) -> str:
    plain = re.sub(r"[\s_-]", "", name.casefold())
    return _DARKNET_SPELLINGS.get(plain, plain)


def _is_unnamed(names: list[str]) -> bool:
    """As `yolov3 import` leaves them without --names."""
    return names == [str(index) for index in range(len(names))]


def describe_classes(names: list[str]) -> str:
    return f"{len(names)} classes ({', '.join(names[:8])}{', ...' if len(names) > 8 else ''})"
