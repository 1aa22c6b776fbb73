title: Pretraining for a site with few cases, tested on an unseen site
notes: The voxel size of this copy of PROMISE12 is a placeholder, so only Dice is reported.
dataset: prostate_mri
test: HK
scales: {3: 3 of BIDMC, 12: BIDMC}
arms: [transformer, conv_matched]
pretraining:
  two sites:
    data: RUNMC+UCL
    train: {max_steps: 400}
primary:
  - [transformer, transformer from two sites]
  - [conv_matched, conv_matched from two sites]
seeds: {max: 8}
metrics: [dice]
train:
  preset: cpu
  max_steps: 200
  steps_per_epoch: 20
  learning_rate: 0.006
  spacing: [4.4, 2.4, 2.4]
  patch_size: [16, 32, 32]
  embed_width: 16
  width: 16
  overlap: 0.25
  mirror: false
