# YOLOv3 on Darknet-53 from scratch, for a dataset of COCO's size on GPUs.
model:
  name: yolov3
  size: 640
augment:
  mixup: 0.5
  mosaic_until: 0.95
  scale: 0.5
  multi_scale: [448, 832]
loss:
  classes: 1
optimizer:
  name: nesterov
  lr: 0.01
  weight_decay: 0.0005
  clip_norm: 35
schedule:
  name: cosine
  final: 0.05
train:
  epochs: 300
  batch_size: null
  reference_batch: 64
checkpoint:
  every_steps: 1000
eval:
  every_steps: 18000 # about ten epochs of COCO
  iou: 0.6
tracking:
  every_steps: 50
