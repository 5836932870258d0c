"""metrics.jsonl: one row for each logged step. It is the record that outlives W&B."""

import msgspec

from pipeline.filesystem.buckets import Place
from pipeline.filesystem.files import append_bytes, flush_to_disk, write_bytes
from pipeline.filesystem.outages import is_passing
from pipeline.filesystem.sparing import Sparing

Row = dict[str, float]
LOSS_TERMS = ("box", "x", "y", "w", "h", "objectness", "class")  # Each loss has some of these.
RATES = ("lr", "backbone_lr", "bias_lr", "backbone_bias_lr")


def read_rows(path: Place) -> list[Row]:
    """The whole rows. A job that was killed may have left half of one."""
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            rows.append(msgspec.json.decode(line, type=dict))
        except msgspec.DecodeError:
            continue
    return rows


class MetricsLog:
    def __init__(self, path: Place, resumed_step: int) -> None:
        """Rows past `resumed_step` are dropped, since those steps are about to be taken again."""
        self._path, self._rewrites = path, Sparing()
        self._lines = [msgspec.json.encode(row) + b"\n" for row in read_rows(path) if row["step"] <= resumed_step]
        self._is_behind = True
        self.flush_to_disk()

    def append(self, row: Row) -> None:
        """In a bucket, or while the disk is away, rows may wait for a later call or the next flush."""
        self._lines.append(msgspec.json.encode(row) + b"\n")
        try:
            self._is_behind = self._is_behind or not append_bytes(self._path, self._lines[-1])
            if self._is_behind:
                self._rewrites.call(self.flush_to_disk)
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
