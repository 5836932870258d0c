# A first run on generated scenes: a minute or two on two cores, with no download.
data:
  source: scenes
model:
  name: yolov3-tiny
  size: 128
train:
  epochs: 4
  batch_size: 16
checkpoint:
  every_steps: 100
tracking:
  every_steps: 20
