"""Several datasets as one, with their classes joined by name."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.data.classes import is_unnamed, paired_classes
from pipeline.data.records import ImageLabels, LabelSet, Sizes, Split
from pipeline.data.validation import refuse_bad_labels
from pipeline.errors import UserError


@dataclass
class JoinedSplit(Split):
    """A file's name starts with the name of its dataset."""

    parts: dict[str, Split]

    def origin(self, image: ImageLabels) -> tuple[Path, Sizes]:
        dataset, _, file_name = image.file_name.partition("/")
        return self.parts[dataset].image_dir / file_name, self.parts[dataset].labels.sizes


def join(datasets: dict[str, list[Split]]) -> list[Split]:
    """Each split joins the splits of that name. Classes are numbered from 1, in the order in which they come."""
    every = [(dataset, split) for dataset, splits in datasets.items() for split in splits]
    _refuse_mixed_naming([split.labels for _, split in every])
    classes: list[str] = []
    joined: dict[str, JoinedSplit] = {}
    for dataset, split in every:
        labels = split.labels
        refuse_bad_labels(labels)  # A large dataset must not hide that a small one was misread.
        known = paired_classes(classes, labels.classes)
        for index, name in enumerate(labels.classes):
            if index not in known:
                classes += [name] * (name not in classes)
                known[index] = classes.index(name)
        labels.renumber({category: known[index] + 1 for index, category in enumerate(labels.category_ids)})
        for image in labels.images:
            image.image_id, image.file_name = f"{dataset}/{image.image_id}", f"{dataset}/{image.file_name}"
        whole = joined.setdefault(
            split.name, JoinedSplit(split.name, LabelSet(" and ".join(datasets), classes, [], []), Path(), {})
        )
        whole.parts[dataset] = split
        for kind in ("images", "bad_labels", "bad_images", "notes", "unread"):
            getattr(whole.labels, kind).extend(getattr(labels, kind))
    for whole in joined.values():
        whole.labels.category_ids = list(range(1, len(classes) + 1))
    return list(joined.values())


def _refuse_mixed_naming(label_sets: list[LabelSet]) -> None:
    unnamed = [labels for labels in label_sets if is_unnamed(labels.classes)]
    if 0 < len(unnamed) < len(label_sets):
        raise UserError(f"{unnamed[0].path} has no class names, and datasets are joined by them. Add the names to it.")
