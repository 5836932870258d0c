"""The `yolov3` command. It only dispatches, and imports a stage when it is called, so that `--help` is instant."""

import argparse
import gc
import io
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from pipeline import __version__
from pipeline.config.schema import DETECTOR_OPTIONS, Precision, Scorer, as_size
from pipeline.errors import UserError
from pipeline.filesystem.urls import local_path, with_secrets, without_secrets

if TYPE_CHECKING:
    from pipeline.launch.job import Request

Arguments = argparse.Namespace


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # A log should not lag behind its job.
    gc.set_threshold(700, 10, 1000)  # Full collections would take a quarter of the time of importing torch.
    parser = _parser()
    # Overrides may follow an option, which argparse alone would refuse.
    arguments, extra = parser.parse_known_args(with_secrets(sys.argv[1:] if argv is None else argv))
    if extra and ("overrides" not in arguments or any(word.startswith("-") for word in extra)):
        parser.error(f"unrecognized arguments: {without_secrets(' '.join(extra))}")
    if extra:
        arguments.overrides += extra

    from pipeline.process.exits import exit_status
    from pipeline.process.logs import command_logging

    with command_logging():
        return exit_status(lambda: arguments.command(arguments))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="yolov3", description="Train, score and deploy YOLOv3.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[Arguments], int | None], purpose: str) -> Callable[..., object]:
        subparser = commands.add_parser(name, help=purpose, description=purpose)
        subparser.set_defaults(command=run)
        return subparser.add_argument

    def plugin_option(option: Callable[..., object]) -> None:
        purpose = "allow a model file to import this module, which has its custom backbone"
        option("--plugin", action="append", default=[], dest="plugins", metavar="MODULE", help=purpose)

    def recipe_options(option: Callable[..., object], default_recipe: str | None = None) -> None:
        optional = {"nargs": "?", "default": default_recipe} if default_recipe else {}
        option(
            "recipe", metavar="RECIPE", help="finetune, quick, demo, coco, paper, classic or a YAML file", **optional
        )
        option("overrides", nargs="*", default=[], metavar="key=value", help="settings, as train --dry-run lists them")
        plugin_option(option)

    def job_options(option: Callable[..., object], default_recipe: str | None = None) -> None:
        recipe_options(option, default_recipe)
        option("--nodes", default="", metavar="N", help="a number, or least:most; by default 1, or every host")
        option("--gpus", default="", metavar="N", help="GPUs for each node, or 0 for the CPU; by default all")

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
        plugin_option(option)

    option = command("run", _run, "shard, train and evaluate: here, over ssh or in a SLURM allocation")
    job_options(option)
    option("--hosts", default="", metavar="a,b", help="run the nodes there, over ssh")
    option("--batch-job", action="store_true", help=argparse.SUPPRESS)
    option("--sbatch-args", default="", help=argparse.SUPPRESS)

    option = command("submit", _submit, "shard, then queue a SLURM job that trains and one that evaluates")
    job_options(option)
    option("--sbatch-args", default="", metavar="TEXT", help="as --sbatch-args='--partition=p --gres=gpu:8'")

    option = command("doctor", _doctor, "check that this machine, some hosts or a SLURM allocation can train well")
    job_options(option, default_recipe="demo")
    option("--hosts", default="", metavar="a,b", help="check these machines, over ssh")

    one_rank = commands.add_parser("examine")  # With no help, it is not listed.
    one_rank.set_defaults(command=_examine)
    recipe_options(one_rank.add_argument)

    option = command("node", _node, "be one node of a job, under any other scheduler")
    option("overrides", nargs="*", default=[], metavar="RECIPE key=value")
    option("--nodes", metavar="N", help="nodes in the job: a number, or least:most (default 1)")
    option("--node-rank", type=int, metavar="N", help="this node's number; node 0 hosts the rendezvous")
    option("--endpoint", metavar="ADDRESS:PORT", help="node 0's IPv4 address, and a free port on it")
    option("--gpus", type=int, metavar="N", help="GPUs to use here; by default all")
    plugin_option(option)
    option("--launched", action="store_true", help=argparse.SUPPRESS)
    option("--free-port", action="store_true", help=argparse.SUPPRESS)

    option = command("shard", _shard, "write a labelled dataset as WebDataset shards")
    option("source", type=_path, metavar="SOURCE", help="the dataset's folder, or a label file")
    option("out", metavar="OUT", help="a folder, s3:// or gs://; gets a folder for each split, and a report")
    option("--images", type=_path, metavar="DIR", help="the images' folder, if it is not in a usual place")

    option = command("download", _download, "fetch, verify and shard COCO 2017 (20 GB)")
    option("dataset", type=_path, metavar="DIR", help="gets the images and labels")
    option("out", metavar="OUT", help="gets the shards")
    option("--mirror", metavar="URL", help="a site with the same archives at the same paths")

    option = command("train", _train, "train or resume a run; under torchrun, be one rank of it")
    recipe_options(option)
    option("--dry-run", action="store_true", help="check and print the resolved config, and do nothing else")

    option = command("eval", _evaluate, "score a run's new models, or one model file")
    option("target", metavar="RUN|MODEL", help="a run folder, or a model file with --data")
    option("--data", metavar="DATA", help="a dataset or its shards; for a run, where its own data is now")
    option("--split", choices=["train", "val", "test"], help="of --data; by default val, or else test")
    option("--classes", default="", metavar="[a,b]|{a: b}", help="of --data: those to keep, or their new names")
    option("--out", type=_path, metavar="DIR", help="gets the metrics, the detections, a report and labels to check")
    option("--watch", action="store_true", help="follow a live run until it has ended")
    option("--patience", type=float, default=60, metavar="S", help="seconds that --watch waits for a trainer (60)")
    option("--stand-by", action="store_true", help=argparse.SUPPRESS)
    option("--min-ap", type=float, metavar="AP", help="exit with status 3 if the best AP is below this fraction")
    option("--scorer", choices=get_args(Scorer), help="default hotcoco")
    detector_options(option, conf=0.001)

    option = command("status", _status, "show runs side by side, with the settings in which they differ")
    option("runs", nargs="+", metavar="RUN")
    option("--json", action="store_true", help="print a list with an object for each run")

    option = command("dashboard", _dashboard, "create the dashboard in a W&B project")
    option("--project", help="by default WANDB_PROJECT, or yolov3")
    option("--entity", help="a W&B user or team; by default your own")

    option = command("sync", _sync, "send W&B what it lacks of a run")
    option("run", metavar="RUN")
    option("--dry-run", action="store_true", help="count the rows and results, and send nothing")

    option = command("score", _score, "score a COCO results file from any detector")
    option("labels", type=_path, metavar="GT.json")
    option("detections", type=_path, metavar="DETECTIONS.json")
    option("--json", action="store_true", help="print only the metrics.json object")
    option("--scorer", choices=get_args(Scorer), help="default hotcoco")
    option("--max-detections", type=int, metavar="N", help="for each image and class; by default to fit the labels")

    option = command("predict", _predict, "find and draw objects in images, folders and videos")
    option("model", metavar="MODEL", help="a model file, one of our ONNX files, or a name such as darknet/yolov3")
    option("inputs", type=_path, nargs="+", metavar="INPUT")
    option("--out", type=_path, metavar="DIR", help="gets the drawings and detections.json; by default predictions-N")
    option("--format", choices=["coco", "yolo", "voc"], help="also write DIR/dataset, for a labelling tool")
    option("--no-draw", action="store_false", dest="draw", help="write no drawings")
    detector_options(option, conf=0.25)

    option = command("import", _import, "make a model file from Darknet's files")
    option("cfg", type=_path, metavar="CFG")
    option("weights", type=_path, metavar="WEIGHTS")
    option("out", type=_path, metavar="OUT", help="the .safetensors file to write")
    option("--names", type=_path, metavar="FILE", help="class names, one a line")
    option("--resize", choices=["stretch", "letterbox"], help="default stretch, unless the cfg has letter_box=1")

    option = command("export", _export, "write a model file as ONNX or as Darknet's files")
    option("model", metavar="MODEL")
    option("out", metavar="OUT", help="a file for onnx, and a folder for darknet")
    option("--format", choices=["onnx", "darknet"], required=True)
    option("--size", type=_size, metavar="N|WxH", help="input size; by default the model's own")
    option("--precision", choices=["fp32", "fp16", "int8"], help="onnx: default fp32; int8 needs --data")
    option("--data", metavar="DATA", help="onnx: a dataset or its shards, to calibrate int8 and to score the file on")
    option("--end-to-end", action="store_true", help="onnx: put resizing, tiles and NMS inside the graph")
    option("--conf", type=float, metavar="C", help="end to end: least score of a detection (default 0.25)")
    option("--iou", type=float, metavar="T", help="end to end: overlap above which NMS drops a box (default 0.45)")
    option("--max-detections", type=int, metavar="N", help="end to end: most detections in an image")
    plugin_option(option)

    option = command("summary", _summary, "list a network's layers, parameters and FLOPs")
    option("name", metavar="NAME|CFG|MODEL", help="a built-in, timm/<name>, a cfg or a model file")
    option("--size", type=_size, metavar="N|WxH", help="input size; by default the file's own, or 416")
    plugin_option(option)
    return parser


def _path(text: str) -> Path:
    try:
        return local_path(text)
    except UserError as error:
        raise argparse.ArgumentTypeError(error) from None


def _size(text: str) -> int | list[int]:
    if not re.fullmatch(r"\d+(x\d+)?", text.lower()):
        raise argparse.ArgumentTypeError(f"'{text}' is not a size. Give one number, or width and height as 640x480")
    return int(text) if text.isdecimal() else [int(side) for side in text.lower().split("x")]


def _given(arguments: Arguments, *names: str) -> dict:
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def _overrides(arguments: Arguments) -> list[str]:
    return arguments.overrides + [f"model.plugins={','.join(arguments.plugins)}"] * bool(arguments.plugins)


def _request(arguments: Arguments) -> "Request":
    from pipeline.launch.job import Request

    return Request.parse(arguments.recipe, _overrides(arguments), arguments.nodes, arguments.gpus)


def _shard(arguments: Arguments) -> None:
    from pipeline.data.sharding import shard

    shard(arguments.source, arguments.out, arguments.images)


def _download(arguments: Arguments) -> None:
    from pipeline.stages.download import download_coco

    download_coco(arguments.dataset, arguments.out, arguments.mirror)


def _train(arguments: Arguments) -> int:
    from pipeline.config.load import load_config

    config = load_config(arguments.recipe, _overrides(arguments))
    if arguments.dry_run:
        from pipeline.planning.plan import preview

        print(preview(config), end="")
        return 0
    from pipeline.stages.train import train

    return train(config, arguments.recipe)


def _run(arguments: Arguments) -> int:
    from pipeline.stages.run import run

    return run(_request(arguments), arguments.hosts, arguments.sbatch_args if arguments.batch_job else None)


def _submit(arguments: Arguments) -> None:
    from pipeline.stages.submit import submit

    submit(_request(arguments), arguments.sbatch_args)


def _doctor(arguments: Arguments) -> int:
    from pipeline.stages.doctor import doctor

    return doctor(_request(arguments), arguments.hosts)


def _examine(arguments: Arguments) -> None:
    from pipeline.config.load import load_config
    from pipeline.stages.examine import examine

    examine(load_config(arguments.recipe, _overrides(arguments)), arguments.recipe)


def _node(arguments: Arguments) -> int:
    from pipeline.stages.node import launched_node, node, print_free_port

    if arguments.free_port:
        print_free_port()
        return 0
    if arguments.launched:
        return launched_node()
    return node(_overrides(arguments), arguments.nodes, arguments.node_rank, arguments.endpoint, arguments.gpus)


def _evaluate(arguments: Arguments) -> int:
    from pipeline.stages.evaluate import Options, evaluate

    names = "target", "data", "split", "classes", "out", "watch", "patience", "stand_by", "min_ap", "device", "plugins"
    settings = _given(arguments, "scorer", *DETECTOR_OPTIONS)
    return evaluate(Options(**{name: getattr(arguments, name) for name in names}, settings=settings))


def _status(arguments: Arguments) -> int:
    from pipeline.stages.status import status

    return status(arguments.runs, arguments.json)


def _dashboard(arguments: Arguments) -> None:
    from pipeline.stages.wandb import create_dashboard

    create_dashboard(arguments.entity, arguments.project)


def _sync(arguments: Arguments) -> None:
    from pipeline.filesystem.buckets import place
    from pipeline.stages.wandb import sync
    from pipeline.store.run_folder import RunFolder

    sync(RunFolder(place(arguments.run)), arguments.dry_run)


def _score(arguments: Arguments) -> None:
    from pipeline.stages.score import score

    score(arguments.labels, arguments.detections, _given(arguments, "scorer", "max_detections"), arguments.json)


def _predict(arguments: Arguments) -> int:
    from pipeline.inference.detector import Detector
    from pipeline.stages.predict import predict

    options = _given(arguments, "device", "plugins", *DETECTOR_OPTIONS)
    detector = Detector.load(arguments.model, **options)
    return predict(detector, arguments.inputs, arguments.out, arguments.draw, arguments.format)


def _import(arguments: Arguments) -> None:
    from pipeline.stages.import_darknet import import_darknet

    import_darknet(arguments.cfg, arguments.weights, arguments.out, arguments.names, arguments.resize)


def _export(arguments: Arguments) -> None:
    from pipeline.api import export

    options = "format", "size", "precision", "data", "end_to_end", "conf", "iou", "max_detections", "plugins"
    export(arguments.model, arguments.out, **_given(arguments, *options))


def _summary(arguments: Arguments) -> None:
    from pipeline.stages.summary import summary

    summary(arguments.name, None if arguments.size is None else as_size(arguments.size), arguments.plugins)
