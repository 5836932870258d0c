# YOLOv3-tiny from scratch, for a CPU or a small dataset. Its schedules stretch with train.epochs.
model:
  name: yolov3-tiny
  size: 320
optimizer:
  name: muon
  lr: 0.006
train:
  epochs: 30
  batch_size: 8
checkpoint:
  every_steps: 200
