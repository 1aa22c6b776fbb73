# What "voxmix demo" runs. Pass --dataset. Its cases.csv needs the sites A, B and C.
format: 1
title: Attention against convolution on synthetic phantoms
notes: These scans are synthetic and the runs are very short. The page shows the method, and says nothing about patients.
test: C
scales: [A, A+B]
arms: [transformer, conv_matched]
seeds: [0, 1]
tubular: [rectum]
train:
  preset: cpu
  max_steps: 150
  steps_per_epoch: 10
  learning_rate: 0.008
  spacing: [4.5, 4, 4]
  patch_size: [16, 32, 32]
  ct_window: [-150, 150]
  foreground_share: 0.8
  augment: 0
  embed_width: 16
  width: 16
  overlap: 0.25
  mirror: false
