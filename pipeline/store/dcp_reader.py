"""Version 1 checkpoints, which torch.distributed.checkpoint wrote. Its own reader would run code from their pickle."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.errors import UserError
from pipeline.filesystem.buckets import Place
from pipeline.filesystem.files import read_span


class _Inert:
    """Stands in for every class and function that the pickle names, and only keeps the fields."""

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.fields = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, _module: str, _name: str) -> type:
        return _Inert


def read_dcp(folder: Place) -> dict[str, Tensor]:
    try:
        metadata = _InertUnpickler(io.BytesIO((folder / ".metadata").read_bytes())).load()
        places = metadata.fields["storage_data"].items()
        return {index.fields["fqn"]: _read_tensor(folder, where.fields) for index, where in places}
    except (pickle.UnpicklingError, AttributeError, LookupError, TypeError, EOFError, RuntimeError):
        raise UserError(f"{folder} holds something other than tensors, so it is not resumed. Remove it.") from None


def _read_tensor(folder: Place, where: dict[str, Any]) -> Tensor:
    span = range(where["offset"], where["offset"] + where["length"])
    content = read_span(folder / Path(where["relative_path"]).name, span)
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
