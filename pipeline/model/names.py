"""From a Darknet network's name to its layers, and from an architecture back to words."""

from pathlib import Path

from pipeline.config.schema import TIMM_PREFIX
from pipeline.errors import UserError, did_you_mean
from pipeline.model import specs
from pipeline.model.builtins import BUILT_INS
from pipeline.model.darknet.cfg import read_cfg
from pipeline.model.darknet.parts import split_layers


def is_cfg(name: str) -> bool:
    return name.lower().endswith(".cfg")


def darknet_layers(name: str) -> specs.Layers:
    if is_cfg(name):
        return read_cfg(Path(name)).layers
    if name not in BUILT_INS:
        raise UserError(
            f"model.name: there is no model '{name}'.{did_you_mean(name, BUILT_INS)} "
            f"Use {', '.join(BUILT_INS)}, a .cfg path, timm/<name> or an import path."
        )
    return BUILT_INS[name]()


def name_of(architecture: specs.Architecture) -> str:
    """As `model.name` would give it. A cfg's path is not kept."""
    if isinstance(architecture.backbone, specs.TimmBackbone):
        return TIMM_PREFIX + architecture.backbone.name
    if isinstance(architecture.backbone, specs.CustomBackbone):
        return architecture.backbone.path
    for name, layers in BUILT_INS.items():
        built_in, _ = split_layers(layers())
        if (built_in.backbone, built_in.neck) == (architecture.backbone, architecture.neck):
            return name
    return "darknet-cfg"


def describe(architecture: specs.Architecture) -> str:
    head = "anchor" if isinstance(architecture.head, specs.AnchorHead) else "anchor-free"
    return f"{name_of(architecture)}, {head} head"
