"""Runs that start from a model file."""

import pytest
import torch

from pipeline.cli import main
from pipeline.config.load import load_config
from pipeline.planning.choices import Machine
from pipeline.planning.plan import plan_run
from pipeline.store.model_file import load_model
from support import CPU, micro_settings, new_trainer


@pytest.fixture(scope="module", params=["anchors", "anchor-free"])
def parent(request, shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    settings = [f"model.head={request.param}", "model.size=[96,64]", "model.resize=stretch", "train.steps=20"]
    assert main(["train", "quick", *micro_settings(shards, folder, *settings)]) == 0
    return folder / "models/last.safetensors"


def child(shards, parent, *more):
    return [
        f"data.source={shards}",
        f"model.weights={parent}",
        "run.dir=run",
        "train.steps=2",
        "tracking.mode=disabled",
        *more,
    ]


def with_classes(names, dataset, edit_labels, cli, tmp_path):
    """The scenes under these names, in this order. Ids 1 to 3 have boxes."""
    for split in ("train", "val"):
        edit_labels(
            lambda labels: labels.update(categories=[{"id": n, "name": name} for n, name in names.items()]), split
        )
    cli("shard", dataset, "out")
    return tmp_path / "out"


@torch.no_grad()
def predictions(network):
    torch.manual_seed(0)
    decoder, logits = network.decoder((96, 64), CPU), network.eval()(torch.rand(2, 3, 64, 96))
    return [decoder.decode(logits), decoder.scores(logits)]


@pytest.mark.parametrize("recipe", ["quick", "finetune"])
def test_the_size_is_kept_and_the_start_is_gentle_unless_the_user_says_otherwise(recipe, parent, shards):
    def planned(*settings):
        config = plan_run(load_config(recipe, child(shards, parent, *settings)), recipe, Machine()).config
        return config.model.input_size, config.model.resize, config.schedule.peak

    assert planned() == ((96, 64), "stretch", 0.1)
    assert planned("model.size=320", "model.resize=letterbox", "optimizer.lr=0.006") == ((320, 320), "letterbox", 1)


def test_an_added_class_leaves_the_others_predictions_as_they_were(parent, dataset, edit_labels, cli, tmp_path):
    shards = with_classes({0: "star", 1: "triangle", 2: "circle", 3: "square"}, dataset, edit_labels, cli, tmp_path)
    trainer = new_trainer(child(shards, parent))
    network = trainer.state.network
    assert "with its head for 3 of the 4 classes" in trainer.weights_origin
    (corners, scores), (parents_corners, parents_scores) = predictions(network), predictions(load_model(parent)[1])
    torch.testing.assert_close(
        (corners, scores[..., [2, 3, 1]]), (parents_corners, parents_scores), atol=1e-3, rtol=1e-4
    )
    assert scores[..., 0].mean() < 0.05


def test_other_classes_get_a_new_head_at_the_full_rate(parent, dataset, edit_labels, cli, tmp_path):
    shards = with_classes(dict(enumerate("abcd", 1)), dataset, edit_labels, cli, tmp_path)
    trainer = new_trainer(child(shards, parent))
    assert "a new head for 4 classes" in trainer.weights_origin and trainer.config.schedule.peak == 1
    torch.testing.assert_close(trainer.state.network.neck.state_dict(), load_model(parent)[1].neck.state_dict())
    assert predictions(trainer.state.network)[1].shape[2] == 4


def test_status_and_a_dry_run_show_the_real_network_and_the_parent(parent, shards, cli, refused):
    head = "anchor-free" if "anchor-free" in (parent.parents[1] / "config.yaml").read_text() else "anchor"
    previewed = cli("train", "quick", *child(shards, parent), "--dry-run")
    cli("train", "quick", *child(shards, parent))
    for printed in previewed, cli("status", "run"):
        assert f"darknet-cfg, {head} head" in printed and str(parent) in printed and "yolov3-tiny" not in printed
    assert "already" in cli("train", "quick", *child(shards, parent)) and "already" in cli("train", "run/config.yaml")
    assert "brings its own network" in refused("train", "quick", *child(shards, parent, "model.width=64"))


def test_a_recipe_s_head_gives_way_to_the_parent_s(model, cli):
    assert "anchor head" in cli("train", "coco", f"model.weights={model}", "--dry-run")
