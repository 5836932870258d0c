"""`yolov3 import`: a model file from Darknet's files."""

from pathlib import Path

from pipeline.errors import UserError
from pipeline.filesystem.files import read_lines
from pipeline.imaging.images import Resize
from pipeline.model.darknet.cfg import Cfg, read_cfg
from pipeline.model.darknet.parts import split_layers
from pipeline.store.model_card import SUFFIX
from pipeline.store.model_file import save_darknet_model


def import_darknet(cfg_file: Path, weights: Path, out: Path, names_file: Path | None, resize: Resize | None) -> None:
    if out.suffix.lower() != SUFFIX:
        raise UserError(f"{out}: a model file's name ends in {SUFFIX}. Use {out.with_suffix(SUFFIX)}.")
    cfg = read_cfg(cfg_file)
    architecture, _ = split_layers(cfg.layers)
    count = architecture.head.classes
    names = [name for _, name in read_lines(names_file)] if names_file else [str(index) for index in range(count)]
    if len(names) != count:
        raise UserError(
            f"{names_file} has {len(names)} names, and {cfg_file} has {count} classes. Give one name a line."
        )
    cfg = Cfg(cfg.layers, cfg.size, resize or cfg.resize)
    save_darknet_model(out, cfg, weights, names, list(range(count)))
    print(f"Wrote {out}: {len(cfg.layers)} layers, {count} classes, {cfg.resize} to {cfg.size[0]}x{cfg.size[1]}")
