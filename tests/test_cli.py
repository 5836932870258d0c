import sys

from support import run


def test_help_imports_no_heavy_library():
    printed = run([sys.executable, "-X", "importtime", "-m", "pipeline", "--help"])
    assert "shard" in printed.stdout
    assert not [name for name in ("torch", "numpy", "wandb") if f" {name}\n" in printed.stderr]
