"""metrics.jsonl: one row for each logged step. It is the record that outlives W&B."""

from pathlib import Path

import msgspec

from pipeline.filesystem.files import flush_to_disk, write_bytes
from pipeline.filesystem.outages import is_passing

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
        self._lines = [msgspec.json.encode(row) + b"\n" for row in read_rows(path) if row["step"] <= resumed_step]
        self._is_behind = True
        self.flush_to_disk()

    def append(self, row: Row) -> None:
        """While the disk is away, rows wait for the next flush."""
        self._lines.append(msgspec.json.encode(row) + b"\n")
        try:
            if self._is_behind:
                self.flush_to_disk()
            else:
                with self._path.open("ab") as file:
                    file.write(self._lines[-1])
        except OSError as error:
            self._is_behind = True
            if not is_passing(error):
                raise

    def flush_to_disk(self) -> None:
        if self._is_behind:  # The file may end in half a row.
            write_bytes(self._path, b"".join(self._lines))
        self._is_behind = True
        flush_to_disk(self._path)
        self._is_behind = False
