"""Scores as tables for a terminal."""

from pipeline.store.results import Result, as_text, figures
from pipeline.terminal import table_text


def print_scores(scores: Result) -> None:
    cells = [(name, as_text(figure)) for name, figure in figures(scores).items()]
    rows = [(*precision, *recall) for precision, recall in zip(cells[:6], cells[6:], strict=True)]
    print(table_text(["Precision", "", "Recall", ""], rows, text_columns=4))
    print(table_text(["Class", "AP"], [(name, as_text(figure)) for name, figure in scores["per_class"].items()]))
