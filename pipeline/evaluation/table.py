"""Scores as tables for a terminal."""

from pipeline.runtime.terminal import table_text
from pipeline.store.results import Result, as_text, figures, unshared_text


def scores_text(scores: Result) -> str:
    cells = [(name, as_text(figure)) for name, figure in figures(scores).items()]
    rows = [(*precision, *recall) for precision, recall in zip(cells[:6], cells[6:], strict=True)]
    by_class = table_text(["Class", "AP"], [(name, as_text(figure)) for name, figure in scores["per_class"].items()])
    note = f"\n{unshared}\n" if (unshared := unshared_text(scores)) else ""
    return table_text(["Precision", "", "Recall", ""], rows, text_columns=4) + "\n" + by_class + note
