# The default for your own data: a pretrained timm backbone with a light neck and an anchor-free head.
# `auto` and `null` are chosen from the data and the machine at a run's first start.
model:
  name: auto
  pretrained: true
  size: null
optimizer:
  lr: 0.008
  momentum: 0.8
  backbone_lr: 0.0003
augment:
  mosaic: 0.7  # Not always, since a mosaic cuts large objects short.
  mosaic_on_objects: true
loss:
  box: 6
train:
  epochs: null
  batch_size: null
  freeze_stride: 4
  freeze_until: null
eval:
  iou: 0.6
