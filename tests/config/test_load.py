import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.config.load import RECIPES, load_config, to_yaml
from pipeline.config.schema import Config, settings
from pipeline.errors import UserError
from support import ROOT


@pytest.mark.parametrize("recipe", [path.stem for path in RECIPES.glob("*.yaml")])
def test_a_dry_run_prints_a_recipe_that_loads_the_same_and_writes_nothing(recipe, cli, tmp_path):
    printed = cli("train", recipe, "run.seed=3", "--dry-run", "model.size=[416,320]")
    assert not list(tmp_path.iterdir())
    (tmp_path / "mine.yaml").write_text(printed)
    assert load_config("mine.yaml") == load_config(recipe, ["run.seed=3", "model.size=[416,320]"])


def test_overrides_beat_the_recipe_which_beats_the_defaults():
    config = load_config("coco", ["train.epochs=7", "optimizer.lr=1e-3"])
    assert (config.train.epochs, config.optimizer.lr, config.model.size, config.run.seed) == (7, 0.001, 640, 0)


@given(
    st.sampled_from(["007", "no", "1e3", "null", "${x}", "a\\${b", "a: b"])
    | st.text(st.characters(codec="utf-8"), max_size=12)
)
def test_text_stays_as_typed_and_survives_being_saved(tmp_path_factory, text):
    config = load_config("quick", [f"tracking.name={text}"])
    assert config.tracking.name == text
    saved = tmp_path_factory.getbasetemp() / "saved.yaml"
    saved.write_text(to_yaml(config), "utf-8")
    assert load_config(str(saved)) == config


def test_tags_stay_text():
    assert load_config("quick", ["tracking.tags=[007,no]"]).tracking.tags == ["007", "no"]
    assert load_config("quick", ["tracking.tags=baseline"]).tracking.tags == ["baseline"]


def test_a_recipe_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "r.yaml").write_bytes(
        b"\xef\xbb\xbf" + (RECIPES / "coco.yaml").read_bytes().replace(b"\n", b"\r\n\r\n")
    )
    assert load_config("r.yaml") == load_config("coco")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=3", "unknown key 'train.epoch'. Did you mean 'train.epochs'?"),
        ("train.patience=3", "unknown key 'train.patience'. The train section has epochs, minutes,"),
        ("train.workers=3", "Did you mean 'data.workers'?"),
        ("trian.epohcs=3", "Did you mean 'train.epochs'?"),
        ("verbose=3", "unknown key 'verbose'. A key is section.name"),
        ("epochs=3", "Did you mean 'train.epochs'?"),
        ("train.epochs", "key=value"),
        ("train.epochs=many", "train.epochs cannot be 'many'"),
        ("train.epochs=0", "at least 1"),
        ("train.epochs=???", "train.epochs"),
        ("optimizer.lr=nan", "optimizer.lr cannot be nan"),
        ("optimizer.name=lion", "adamw"),
        ("model.size=[1,", "model.size: cannot read"),
        ("model.size=[64,64,64]", "is not a size"),
        ("model.size=300", "model.size: 300 is not a multiple of the network's stride, 32, up to 8192. Use 288."),
        ("model.name=yolov3tiny", "Did you mean yolov3-tiny?"),
        ("model.anchors=[[1,2]]", "Give the 6"),
        ("model.weights=none.weights", "none.weights"),
        ("augment.multi_scale=[608,320]", "is not a range"),
        ("train.freeze_backbone=true", "random weights"),
        ("data.train=nowhere", "data.train: there is no file or folder nowhere"),
        ("run.seed=0", "There is no data to train on"),
    ],
)
def test_a_bad_setting_is_named_before_any_work(override, message, refused, tmp_path):
    assert message in refused("train", "quick", override)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "text", ["train: [", "- 1", "train:\n  epochz: 3", "train: 3", "7", "train:\n\tepochs: 1", "a: " + "[" * 5000]
)
def test_a_bad_recipe_is_named(text, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=r"bad\.yaml"):
        load_config("bad.yaml")


def test_the_docs_list_every_key_with_its_default_and_meaning():
    rows = re.findall(r"^\| `(\w+\.\w+)`( †)? \| `(.*?)` \| (.*) \|$", (ROOT / "docs" / "config.md").read_text(), re.M)
    assert [row[0] for row in rows] == [key for key, _, _ in settings(Config())]
    for (key, free, default, meaning), (_, value, declared) in zip(rows, settings(Config()), strict=True):
        assert load_config("quick", [f"{key}={default.strip(chr(34))}"]) == load_config(
            "quick", [f"{key}={'null' if value is None else value}"]
        )
        assert meaning.startswith(declared.metadata["meaning"]) and bool(free) == declared.metadata["free"]
