"""Version 1 of model files and checkpoints described any network as one list of layers."""

from typing import Any

import msgspec

from pipeline.model import specs
from pipeline.model.darknet.parts import Origins, split_after_backbone, split_layers


def split_layer_list(stored: list[dict[str, Any]]) -> tuple[specs.Architecture, Origins]:
    """Gives the architecture, and where each of its modules stood in the list."""
    if stored[0]["type"] != "timmbackbone":
        return split_layers(msgspec.convert(stored, specs.Layers))
    start = 1 + len(specs.FEATURE_STRIDES)  # The backbone was followed by an entry for each of its maps.
    backbone = stored[0] | {"channels": [entry["channels"] for entry in stored[1:start]]}
    _, neck, head, origins = split_after_backbone(msgspec.convert(stored[start:], specs.Layers), start)
    return specs.Architecture(msgspec.convert(backbone, specs.TimmBackbone), neck, head), origins | {"backbone": 0}
