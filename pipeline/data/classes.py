"""Matching a model's classes with a dataset's."""

from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True)
class ClassMatch:
    dataset_index: list[int]  # for each of the model's classes
    differences: list[str]  # names that were paired by position alone


def match_classes(model: list[str], dataset: list[str]) -> ClassMatch | None:
    """By name when all match; else by order, if the counts agree and shared names hold the same positions."""
    position = {name: index for index, name in enumerate(dataset)}
    if len(model) != len(dataset):
        return None
    if len(position) == len(dataset) and set(model) == set(dataset):
        return ClassMatch([position[name] for name in model], [])
    shared = set(model) & set(dataset)
    renamed = [(ours, theirs) for ours, theirs in zip(model, dataset, strict=True) if ours != theirs]
    if any(ours in shared or theirs in shared for ours, theirs in renamed):
        return None
    return ClassMatch(list(range(len(model))), [f"'{ours}' as '{theirs}'" for ours, theirs in renamed])


def shared_classes(model: list[str], dataset: list[str]) -> dict[int, int]:
    """For each of the dataset's classes whose name the model has once, its index there."""
    counts, position = Counter(model), {name: index for index, name in enumerate(model)}
    return {index: position[name] for index, name in enumerate(dataset) if counts[name] == 1}


def describe_classes(names: list[str]) -> str:
    return f"{len(names)} classes ({', '.join(names[:8])}{', ...' if len(names) > 8 else ''})"
