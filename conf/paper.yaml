# The settings of Darknet's yolov3.cfg. The paper starts from model.weights=darknet53.conv.74.
model:
  name: yolov3
  size: 416
  fit_anchors: false
augment:
  mosaic: 0
  scale: 0.3 # with shift, in place of Darknet's jitter=.3
  shift: 0.15
  hue: 0.1
  saturation: 1.5
  brightness: 1.5
  multi_scale: [320, 608]
  multi_scale_every_steps: 10
loss:
  name: paper
  box: 1
  classes: 1
  ignore_iou: 0.7
optimizer:
  name: sgd
  lr: 0.001
  weight_decay: 0.0005
  clip_norm: 0
schedule:
  name: multistep
  milestones: [0.79968013, 0.89964014] # steps 400,000 and 450,000
  warmup_steps: 1000
  warmup_power: 4
train:
  steps: 500200
  batch_size: 64
  average_decay: 0
checkpoint:
  every_steps: 1000
eval:
  every_steps: 20000
