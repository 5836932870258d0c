# Darknet-53 with YOLOv3's neck and the anchor-free head, from scratch, for a dataset of COCO's size on GPUs.
# docs/benchmarks.md has the evidence for each choice.
model:
  name: yolov3-spp
  head: anchor-free
  size: 640
augment:
  mixup: 0.15
  mosaic_until: 0.8
  scale: 0.5
  multi_scale: [448, 832]
optimizer:
  name: muon
  lr: 0.01
  momentum: 0.8
  weight_decay: 0.005  # The weights forget in 20,000 steps, about 11 epochs of COCO.
train:
  epochs: 100
  batch_size: null
  reference_batch: 64
checkpoint:
  every_steps: 1000
eval:
  iou: 0.6
tracking:
  every_steps: 50
