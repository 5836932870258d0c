"""The `yolov3` command. It only dispatches, and imports a stage when it is called, so that `--help` is instant."""

import argparse
import gc
import io
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import get_args

from pipeline import __version__
from pipeline.config.schema import DETECTOR_OPTIONS, EvalConfig, Precision, Scorer, as_size
from pipeline.errors import UserError, exit_status
from pipeline.urls import without_secrets

Arguments = argparse.Namespace


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # A log should not lag behind its job.
    gc.set_threshold(700, 10, 1000)  # Full collections would take a quarter of the time of importing torch.
    parser = _parser()
    # Overrides may follow an option, which argparse alone would refuse.
    arguments, extra = parser.parse_known_args(argv)
    if extra and ("overrides" not in arguments or any(word.startswith("-") for word in extra)):
        parser.error(f"unrecognized arguments: {without_secrets(' '.join(extra))}")
    if extra:
        arguments.overrides += extra
    return exit_status(lambda: arguments.command(arguments))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="yolov3", description="Train, score and deploy YOLOv3.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[Arguments], int | None], purpose: str) -> Callable[..., object]:
        subparser = commands.add_parser(name, help=purpose, description=purpose)
        subparser.set_defaults(command=run)
        return subparser.add_argument

    def detector_options(option: Callable[..., object], conf: float) -> None:
        option("--conf", type=float, metavar="C", help=f"least score of a detection (default {conf})")
        option("--iou", type=float, metavar="T", help="overlap above which NMS drops a box (default 0.45)")
        option("--max-detections", type=int, metavar="N", help="most detections in an image")
        option("--size", type=_size, metavar="N|WxH", help="input size; by default the model's own")
        option("--tile-scale", type=float, metavar="S", help="scale images by this and tile them; 0 takes them whole")
        option("--tile-overlap", type=float, metavar="F", help="least share of a tile that its neighbour has too")
        option("--batch-size", type=int, metavar="N", help="images per forward pass (default 16)")
        option("--device", default="auto", metavar="D", help="auto, cpu, cuda or cuda:N")
        option("--precision", choices=get_args(Precision), help="by default the fastest that the hardware has")

    option = command("shard", _shard, "write a COCO, YOLO or VOC dataset as WebDataset shards")
    option("source", type=Path, metavar="SOURCE", help="the dataset's folder, or a label file")
    option("out", metavar="OUT", help="a folder, s3:// or gs://; gets a folder for each split, and a report")
    option("--images", type=Path, metavar="DIR", help="the images' folder, if it is not in a usual place")

    option = command("download", _download, "fetch, verify and shard COCO 2017 (20 GB)")
    option("dataset", type=Path, metavar="DIR", help="gets the images and labels")
    option("out", metavar="OUT", help="gets the shards")
    option("--mirror", metavar="URL", help="a site with the same archives at the same paths")

    option = command("train", _train, "train or resume a run; under torchrun, be one rank of it")
    option("recipe", metavar="RECIPE", help="finetune, quick, demo, coco, paper, classic or a YAML file")
    option("overrides", nargs="*", default=[], metavar="key=value", help="settings, as --dry-run lists them")
    option("--dry-run", action="store_true", help="check and print the resolved config, and do nothing else")

    option = command("eval", _evaluate, "score a run's new models, or one model file")
    option("target", type=Path, metavar="RUN|MODEL", help="a run folder, or a model file with --data and --out")
    option("--data", metavar="SHARDS", help="the shards to score on; for a run, where its own are now")
    option("--out", type=Path, metavar="DIR", help="gets metrics.json and detections.json")
    option("--watch", action="store_true", help="follow a live run until it has ended")
    option("--patience", type=float, default=60, metavar="S", help="seconds that --watch waits for a trainer (60)")
    option("--min-ap", type=float, metavar="AP", help="exit with status 3 if the best AP is below this fraction")
    option("--scorer", choices=get_args(Scorer), help="default hotcoco")
    detector_options(option, conf=0.001)

    option = command("status", _status, "show runs side by side, with the settings in which they differ")
    option("runs", type=Path, nargs="+", metavar="RUN")

    option = command("dashboard", _dashboard, "create the dashboard in a W&B project")
    option("--project", help="by default WANDB_PROJECT, or yolov3")
    option("--entity", help="a W&B user or team; by default your own")

    option = command("sync", _sync, "send a run folder's offline runs to W&B")
    option("run", type=Path, metavar="RUN")
    option("--dry-run", action="store_true", help="list what would be sent")

    option = command("score", _score, "score a COCO results file from any detector")
    option("labels", type=Path, metavar="GT.json")
    option("detections", type=Path, metavar="DETECTIONS.json")
    option("--json", action="store_true", help="print only the metrics.json object")
    option("--scorer", choices=get_args(Scorer), help="default hotcoco")
    option("--max-detections", type=int, metavar="N", help="detections scored per image and class (default 100)")

    option = command("predict", _predict, "find and draw objects in images, folders and videos")
    option("model", type=Path, metavar="MODEL")
    option("inputs", type=Path, nargs="+", metavar="INPUT")
    option("--out", type=Path, required=True, metavar="DIR", help="gets the drawings and detections.json")
    detector_options(option, conf=0.25)

    option = command("import", _import, "make a model file from Darknet's files")
    option("cfg", type=Path, metavar="CFG")
    option("weights", type=Path, metavar="WEIGHTS")
    option("out", type=Path, metavar="OUT", help="the .safetensors file to write")
    option("--names", type=Path, metavar="FILE", help="class names, one a line")
    option("--resize", choices=["stretch", "letterbox"], help="default stretch, unless the cfg has letter_box=1")

    option = command("export", _export, "write a model file as ONNX or as Darknet's files")
    option("model", type=Path, metavar="MODEL")
    option("out", type=Path, metavar="OUT", help="a file for onnx, and a folder for darknet")
    option("--format", choices=["onnx", "darknet"], required=True)

    option = command("summary", _summary, "list a network's layers, parameters and FLOPs")
    option("name", metavar="NAME|CFG|MODEL", help="a built-in, timm/<name>, a cfg or a model file")
    option("--size", type=_size, metavar="N|WxH", help="input size; by default the file's own, or 416")
    return parser


def _size(text: str) -> int | list[int]:
    if not re.fullmatch(r"\d+(x\d+)?", text.lower()):
        raise argparse.ArgumentTypeError(f"'{text}' is not a size. Give one number, or width and height as 640x480")
    return int(text) if text.isdecimal() else [int(side) for side in text.lower().split("x")]


def _given(arguments: Arguments, *names: str) -> dict:
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def _eval_settings(arguments: Arguments, defaults: EvalConfig) -> EvalConfig:
    from pipeline.config.checks import check_config
    from pipeline.config.schema import Config

    settings = EvalConfig(**vars(defaults) | _given(arguments, *vars(defaults)))
    check_config(Config(eval=settings))
    return settings


def _shard(arguments: Arguments) -> None:
    from pipeline.stages.shard import shard

    shard(arguments.source, arguments.out, arguments.images)


def _download(arguments: Arguments) -> None:
    from pipeline.stages.download import download_coco

    download_coco(arguments.dataset, arguments.out, arguments.mirror)


def _train(arguments: Arguments) -> int:
    from pipeline.config.load import load_config

    config = load_config(arguments.recipe, arguments.overrides)
    if arguments.dry_run:
        from pipeline.stages.plan import preview

        print(preview(config), end="")
        return 0
    from pipeline.stages.train import train

    return train(config, arguments.recipe)


def _evaluate(arguments: Arguments) -> int:
    from pipeline.stages import evaluate
    from pipeline.store.run_folder import RunFolder

    target, data, out, min_ap = arguments.target, arguments.data, arguments.out, arguments.min_ap
    run = RunFolder(target)
    if min_ap is not None and not 0 <= min_ap <= 1:
        raise UserError(f"--min-ap cannot be {min_ap}. Give a fraction from 0 to 1.")
    if arguments.watch:
        evaluate.wait_for_run(run, arguments.patience)
    if not target.exists():
        raise UserError(f"{target}: no such run folder or model file. Check the path.")

    def score(detect: evaluate.Detect) -> int:
        if target.is_dir() and not out:
            settings = _eval_settings(arguments, run.read_config()[0].eval)
            evaluator = evaluate.RunEvaluator(run, evaluate.validation_shards(run, data), settings, detect)
            return evaluator.evaluate(arguments.watch, arguments.patience, min_ap)
        if target.is_dir() or arguments.watch or not (data and out):
            raise UserError(f"{target}: give a run folder, or a model file with both --data SHARDS and --out DIR.")
        return evaluate.evaluate_file(target, data, out, _eval_settings(arguments, EvalConfig()), min_ap, detect)

    return evaluate.with_detector(arguments.device, score)


def _status(arguments: Arguments) -> int:
    from pipeline.stages.status import status

    return status(arguments.runs)


def _dashboard(arguments: Arguments) -> None:
    from pipeline.stages.account import create_dashboard

    create_dashboard(arguments.entity, arguments.project)


def _sync(arguments: Arguments) -> int:
    from pipeline.stages.account import sync
    from pipeline.store.run_folder import RunFolder

    return sync(RunFolder(arguments.run), arguments.dry_run)


def _score(arguments: Arguments) -> None:
    from pipeline.stages.score import score

    score(arguments.labels, arguments.detections, _eval_settings(arguments, EvalConfig()), arguments.json)


def _predict(arguments: Arguments) -> int:
    from pipeline.inference.detector import Detector
    from pipeline.stages.predict import predict

    options = _given(arguments, "device", *DETECTOR_OPTIONS)
    return predict(Detector.load(arguments.model, **options), arguments.inputs, arguments.out)


def _import(arguments: Arguments) -> None:
    from pipeline.stages.convert import import_darknet

    import_darknet(arguments.cfg, arguments.weights, arguments.out, arguments.names, arguments.resize)


def _export(arguments: Arguments) -> None:
    from pipeline.stages.convert import export_darknet, export_to_onnx

    (export_darknet if arguments.format == "darknet" else export_to_onnx)(arguments.model, arguments.out)


def _summary(arguments: Arguments) -> None:
    from pipeline.stages.summary import summary

    summary(arguments.name, None if arguments.size is None else as_size(arguments.size))
