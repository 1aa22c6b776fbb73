# What "voxmix demo" runs. Pass --dataset. Its cases.csv needs the sites A, B and C.
format: 1
title: Pooling against convolution on synthetic phantoms
notes: These scans are synthetic and the runs are very short. The page shows the method, and says nothing about patients.
test: C
arms: [conv, pool_max]
seeds: {max: 6}
tubular: [rectum]
train:
  preset: auto
  max_steps: 180
  steps_per_epoch: 10
  spacing: [4.5, 4, 4]
  patch_size: [16, 32, 32]
  ct_window: [-150, 150]
  augment: 0
  embed_width: 16
  width: 16
  overlap: 0.25
  mirror: false
