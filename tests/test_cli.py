import sys

import pytest

import pipeline
from pipeline.cli import main
from pipeline.errors import UserError
from support import micro_settings, run


def test_help_imports_no_heavy_library():
    printed = run([sys.executable, "-X", "importtime", "-m", "pipeline", "--help"])
    assert "shard" in printed.stdout
    assert not [name for name in ("torch", "numpy", "wandb") if f" {name}\n" in printed.stderr]


def test_a_url_never_becomes_a_local_folder(shards, model, scenes, refused, capsys, tmp_path):
    url = "s3://key:hunter2@bucket/run"
    for key in ("run.dir", "data.cache_dir", "model.weights"):
        settings = micro_settings(shards, "run", f"{key}={url}")
        assert f"{key}: s3://_secret_@bucket/run " in refused("run", "quick", *settings)
    with pytest.raises(SystemExit):
        main(list(map(str, ["predict", model, scenes / "val", "--out", url])))
    assert "s3://_secret_@bucket/run is a URL" in capsys.readouterr().err
    with pytest.raises(UserError, match="is a URL"):
        pipeline.export(model, "ftp://127.0.0.1/model", format="darknet")
    assert not list(tmp_path.iterdir())
