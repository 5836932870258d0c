"""Evaluating 5,000 images with COCO scoring, as whole commands, against ultralytics. Both use YOLOv3-tiny at 320.

Both sides are first trained briefly.
"""

import shutil

import peer
from pipeline.data.shard_reader import ShardSet
from pipeline.data.storage import Folder
from pipeline.store.run_folder import RunFolder, content_name
from timing import IS_SHORT, YOLOV3, make_train, repeated, run, seconds, shards_of, timed_with_peak, workplace

IMAGES = 500 if IS_SHORT else 5000

dataset, scratch = workplace()
their_model = scratch / f"{dataset.name}-yolov3-tiny/weights/last.pt"
settings = {"data": peer.converted(dataset, scratch / f"{dataset.name}-yolo"), "imgsz": 320, "batch": 16, "epochs": 5}
run(*peer.command("train", model="yolov3-tiny.yaml", scratch=scratch, name=their_model.parts[-3], **settings))
make_train(dataset, our_run := scratch / f"{dataset.name}-quick", "train.epochs=6", recipe="quick")
idle = min(seconds(lambda: run(*YOLOV3, "eval", our_run)) for _ in range(3))
print(f"yolov3 eval RUN with nothing pending: {idle:.2f} s")

large = repeated(dataset, scratch, train=1, val=IMAGES)
data = peer.converted(large, scratch / f"{large.name}-yolo")
# As a run, so that the diagnosis, the report and W&B are in the time.
pending = shutil.copytree(our_run, scratch / "pending", ignore=shutil.ignore_patterns("step-*", "best*", "wandb"))
shutil.copy(pending / "models/last.safetensors", pending / "models/step-1.safetensors")
config = (pending / "config.yaml").read_text()
old_val = next(line for line in config.splitlines() if line.startswith("  val: "))
val = ShardSet(Folder(shards_of(large, scratch) / "val"))
config = config.replace(RunFolder(pending).read_config()[1].inputs["data.val"], content_name(val.fingerprint))
(pending / "config.yaml").write_text(config.replace(old_val, f"  val: {val.folder}"))

slow, their_peak = timed_with_peak(
    *peer.command("validate", model=their_model, scratch=scratch, data=data, imgsz=320, batch=16, max_det=100)
)
fast, our_peak = timed_with_peak(*YOLOV3, "eval", pending)
print(f"{IMAGES:,} images: ultralytics {slow:.0f} s, {their_peak:.0f} MB", end="; ")
print(f"ours {fast:.0f} s, {our_peak:.0f} MB; {slow / fast:.2f}x")
