"""Matching a model's classes with a dataset's."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from pipeline.data.records import LabelSet

# Darknet's coco.names has Pascal VOC's words for these. Its other two differ only in a space.
_DARKNET_SPELLINGS = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}


def paired_classes(
    model: list[str], dataset: list[str], model_ids: Sequence[int] = (), dataset_ids: Sequence[int] = ()
) -> dict[int, int]:
    """For each of the dataset's classes that the model has, its index there.

    They are paired by name, or by order if one side has no names. Category ids tell classes of one name apart.
    """
    if len(model) == len(dataset) and (
        list(map(_plain, model)) == list(map(_plain, dataset)) or is_unnamed(model) != is_unnamed(dataset)
    ):
        by_name = shared_classes(model, dataset)
        return by_name if len(set(by_name.values())) == len(model) else {index: index for index in range(len(model))}
    with_id = {pair: index for index, pair in enumerate(zip(model, model_ids, strict=False))}
    twins = enumerate(zip(dataset, dataset_ids, strict=False))
    return shared_classes(model, dataset) | {index: with_id[pair] for index, pair in twins if pair in with_id}


def shared_classes(model: list[str], dataset: list[str]) -> dict[int, int]:
    """For each of the dataset's classes whose name the model has once, its index there. An exact name comes first."""
    shared: dict[int, int] = {}
    for spelt in (str, _plain):
        taken = set(shared.values())
        names = [None if index in taken else spelt(name) for index, name in enumerate(model)]
        counts, position = Counter(names), {name: index for index, name in enumerate(names)}
        rest = {index: spelt(name) for index, name in enumerate(dataset) if index not in shared}
        shared |= {index: position[name] for index, name in rest.items() if counts[name] == 1}
    return dict(sorted(shared.items()))


def clean_classes(labels: LabelSet) -> None:
    """Names that differ only in what cannot be seen, such as a no-break space, are one class."""
    first: dict[str, tuple[str, int]] = {}
    kept, new_ids = {}, {}
    for name, category in zip(labels.classes, labels.category_ids, strict=True):
        clean = clean_name(name)
        spelling, earlier = first.setdefault(clean, (name, category))
        new_ids[category] = category if name == spelling else earlier  # The very same name twice is meant.
        kept[new_ids[category]] = clean
    if len(kept) < len(new_ids):
        labels.renumber(new_ids)
    labels.classes, labels.category_ids = list(kept.values()), list(kept)


def clean_name(name: str) -> str:
    return " ".join(re.sub("[\u200b\ufeff]", "", unicodedata.normalize("NFC", name)).split())


def _plain(name: str) -> str:
    plain = re.sub(r"[\s_-]", "", name.casefold())
    return _DARKNET_SPELLINGS.get(plain, plain)


def is_unnamed(names: list[str]) -> bool:
    """As `yolov3 import` leaves them without --names, and a data.yaml that has only `nc`."""
    return names == [str(index) for index in range(len(names))]


def describe_classes(names: list[str]) -> str:
    return f"{len(names)} classes ({', '.join(names[:8])}{', ...' if len(names) > 8 else ''})"
