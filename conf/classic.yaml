# The settings of the widely copied PyTorch port (BobLiu20/YOLOv3_PyTorch).
# It starts from a pretrained backbone: give model.weights=darknet53.conv.74, or model.name=timm/<name>.
model:
  name: yolov3
  size: 416
  resize: stretch
  pretrained: true
  fit_anchors: false
augment: # colour only
  mosaic: 0
  scale: 0
  shift: 0
  flip: 0
loss:
  name: classic
  box: 2.5
  classes: 1
  negatives: 0.5
  ignore_iou: 0.5
optimizer:
  name: sgd
  lr: 0.01
  backbone_lr: 0.001
  weight_decay: 0.00004
  decay_all: true
  clip_norm: 0
schedule:
  name: step
  every_epochs: 20
  warmup_steps: 0
train:
  epochs: 100
  batch_size: 64
  average_decay: 0
