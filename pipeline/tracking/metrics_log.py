"""metrics.jsonl: one row for each logged step. It is the record that outlives W&B."""

from pathlib import Path

import msgspec

from pipeline.filesystem.files import flush_to_disk, write_bytes

Row = dict[str, float]
LOSS_TERMS = ("box", "x", "y", "w", "h", "objectness", "class")  # Each loss has some of these.
RATES = ("lr", "backbone_lr", "bias_lr", "backbone_bias_lr")


def read_rows(path: Path) -> list[Row]:
    """The whole rows. A job that was killed may have left half of one."""
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            rows.append(msgspec.json.decode(line, type=dict))
        except msgspec.DecodeError:
            continue
    return rows


class MetricsLog:
    def __init__(self, path: Path, resumed_step: int) -> None:
        """Rows past `resumed_step` are dropped, since those steps are about to be taken again."""
        self._path = path
        kept = [row for row in read_rows(path) if row["step"] <= resumed_step]
        write_bytes(path, msgspec.json.Encoder().encode_lines(kept))

    def append(self, row: Row) -> None:
        with self._path.open("ab") as file:
            file.write(msgspec.json.encode(row) + b"\n")

    def flush_to_disk(self) -> None:
        flush_to_disk(self._path)
