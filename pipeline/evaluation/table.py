"""Scores as tables for a terminal."""

from typing import Any

from pipeline.terminal import table_text


def as_text(figure: float | None) -> str:
    return "absent" if figure is None else f"{figure:.4f}"


def print_scores(scores: dict[str, Any]) -> None:
    precisions, recalls = (
        [(name, as_text(scores[name])) for name in scores if name[:2] == kind] for kind in ("AP", "AR")
    )
    print(
        table_text(["Precision", "", "Recall", ""], [(*ap, *ar) for ap, ar in zip(precisions, recalls, strict=True)], 4)
    )
    print(table_text(["Class", "AP"], [(name, as_text(figure)) for name, figure in scores["per_class"].items()]))
