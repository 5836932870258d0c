"""A real Jupyter kernel."""

import pytest
from jupyter_client.manager import KernelManager

from support import logged_steps, micro_overrides, wait_for


@pytest.fixture
def kernel(tmp_path):
    manager = KernelManager(transport="ipc")
    manager.start_kernel(cwd=str(tmp_path))
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(60)
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def execute(client, code):
    """What the cell showed."""
    messages = []
    reply = client.execute_interactive(code, output_hook=messages.append, timeout=280)["content"]
    assert reply["status"] == "ok", "\n".join(reply["traceback"])
    return "".join(message["content"].get("text", "") for message in messages)


def test_a_kernel_trains_evaluates_and_predicts_twice_and_an_interrupt_saves(kernel, shards, scenes, tmp_path):
    manager, client = kernel
    execute(client, "import pipeline, wandb; own = wandb.init(mode='offline')")
    for name in ("first", "second"):
        overrides = micro_overrides(shards, name, "train.steps=200", "optimizer.lr=0.01", "tracking.mode=offline")
        shown = execute(client, f"run = pipeline.train('quick', {overrides}, nodes={1 + (name == 'second')})")
        assert "━" in shown and "200/200" in shown and "Warning" not in shown
        execute(client, "assert pipeline.evaluate(run)['AP50'] > 0.1")
        execute(client, f"assert any(pipeline.Detector.load(run.best_model, conf=0.05).stream('{scenes}/val'))")
        assert len(list(tmp_path.glob(f"{name}/wandb/offline-run-*"))) >= 2
    execute(client, "assert wandb.run is own; own.log({'still': 1}); own.finish()")

    cell = client.execute(f"pipeline.train('quick', {micro_overrides(shards, 'endless', 'train.steps=1000000')})")
    wait_for(lambda: logged_steps(tmp_path / "endless"))
    manager.interrupt_kernel()
    reply = client.get_shell_msg(timeout=100)
    assert (reply["parent_header"]["msg_id"], reply["content"]["ename"]) == (cell, "KeyboardInterrupt")
    assert list(tmp_path.glob("endless/checkpoints/step-*/checkpoint.json"))
