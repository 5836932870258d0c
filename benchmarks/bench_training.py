"""Training from the command line, against ultralytics: images a second, the wait for the first step, and memory."""

import itertools
import subprocess
import time
from importlib.util import find_spec

import psutil
import torch

import peer
from timing import IS_SHORT, WITH_PEER, YOLOV3, ratios, repeated, rounds, run, shards_of, spread, workplace

ON_GPU = torch.cuda.is_available()
EVERY = 10 if ON_GPU else 1  # steps between lines, since each line makes the host wait for the GPU
# The recipe, the size, the batch, the lines that are left out, and those that are timed.
CASES = {
    "yolov3-tiny": ("quick", 320, 64, 3, 10) if ON_GPU else ("quick", 320, 16, 2, rounds(5)),
    "yolov3": ("coco", 416, 64, 3, 10) if ON_GPU else ("coco", 416, 4, 1, rounds(3)),
}


def watch(command: list[str], warm_up: int, steps: int) -> tuple[float, list[float], float]:
    """Seconds to the first line, seconds between the timed lines, and the peak megabytes of all its processes."""
    ends, peak, start = [], 0.0, time.perf_counter()
    with psutil.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as trainer:
        for _ in itertools.islice((line for line in trainer.stdout if line.startswith("step ")), warm_up + steps):
            ends.append(time.perf_counter())
            if len(ends) == warm_up + steps - 1:
                peak = sum(map(peak_megabytes, family := [trainer, *trainer.children(recursive=True)]))
        for process in filter(psutil.Process.is_running, family):
            process.kill()
    return ends[0] - start, [after - before for before, after in itertools.pairwise(ends[warm_up - 1 :])], peak


def peak_megabytes(process: psutil.Process) -> float:
    with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
        return next((int(line.split()[1]) * 1024 / 1e6 for line in status if line.startswith("VmHWM")), 0)


dataset, scratch = workplace()
if ON_GPU:  # The peer saves after each epoch, so the timed steps must fit in one.
    dataset = repeated(dataset, scratch, train=8500, val=16)
shards, data = shards_of(dataset, scratch), peer.converted(dataset, scratch / f"{dataset.name}-yolo")
for name, (recipe, size, batch, warm_up, lines) in CASES.items():
    network = {"model": f"{name}.yaml", "scratch": scratch, "imgsz": size}
    print(f"{name} at {size}, batch {batch}")
    if not IS_SHORT:
        their_flops = float(run(*peer.command("flops", **network)).split()[-1])
        our_flops = run(*YOLOV3, "summary", name, f"--size={size}").split()[-4]
        print(f"  GFLOPs with 80 classes: ultralytics {their_flops:.1f}, ours {our_flops}")
    settings = [f"data.source={shards}", f"model.size={size}", "model.head=anchors", f"train.batch_size={batch}"]
    settings += [
        f"model.name={name}",
        "augment.multi_scale=[]",
        f"tracking.every_steps={EVERY}",
        "tracking.mode=offline" if find_spec("wandb") else "tracking.mode=disabled",
    ]
    for precision, amp in {"auto": {}, **({} if IS_SHORT else {"fp32": {"amp": False}})}.items():
        own = f"train.precision={precision}", f"run.dir={scratch / name / precision}"
        sides = {"ours": [*YOLOV3, "train", recipe, *settings, *own]}
        if WITH_PEER:
            length = {"steps": EVERY * (warm_up + lines), "every": EVERY}
            sides["ultralytics"] = peer.command("train", **network, **amp, **length, data=data, batch=batch)
        timings = []
        for side, command in sides.items():
            first, durations, peak = watch(command, warm_up, lines)
            rate = spread([EVERY * batch / taken for taken in durations])
            print(f"  {precision}, {side}: {rate} images/s, step {EVERY} at {first:.1f} s, {peak:.0f} MB")
            timings.append(durations)
        if WITH_PEER:
            print(f"  {precision}: {ratios(*reversed(timings))}")
