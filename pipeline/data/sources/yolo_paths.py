"""Where the paths in a YOLO description lead. They are often written for another machine or another folder."""

import os
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from pipeline.data.sources.layout import AnyCase
from pipeline.errors import UserError


@dataclass
class PathFinder:
    description: Path
    files: AnyCase = field(default_factory=AnyCase)
    _written_as: dict[str, str] = field(default_factory=dict)  # by what each path led to
    _shortened: set[str] = field(default_factory=set)

    def find(self, text: str, bases: list[Path]) -> Path | None:
        """As it is written, if that exists. Otherwise leading folders are dropped until the rest is found."""
        path = PurePosixPath(text.replace("\\", "/"))
        inner = [part for part in path.parts if part not in ("/", "..")]
        if as_written := self._first([base / path for base in bases]):
            # Roboflow writes ../train for a folder that lies beside the description.
            beside = path.parts[:1] == ("..",) and inner and self._first([bases[0].joinpath(*inner)])
            if beside and not beside.samefile(as_written):
                raise UserError(
                    f"{self.description}: {text} may mean {os.path.normpath(as_written)} or {beside}, and both are "
                    "there. Write the path of the one you mean in full."
                )
            return as_written
        tails = [inner[start:] for start in range(len(inner)) if not start or inner[start:] != ["images"]]
        if found := self._first([base.joinpath(*tail) for tail in tails for base in bases]):
            self._shortened.add(text)
        return found

    def find_distinct(self, text: str, bases: list[Path]) -> Path | None:
        """Two paths that differ must not be shortened to one."""
        if found := self.find(text, bases):
            earlier = self._written_as.setdefault(os.path.normpath(found), text)
            if earlier != text and not self._shortened.isdisjoint((earlier, text)):
                raise UserError(
                    f"{self.description}: {text if text in self._shortened else earlier} is not there, and the "
                    f"nearest match, {found}, is what {earlier if text in self._shortened else text} names too. "
                    "Correct the path, or mount or fetch what it names."
                )
        return found

    def _first(self, paths: list[Path]) -> Path | None:
        return next(filter(None, map(self.files.find, paths)), None)
