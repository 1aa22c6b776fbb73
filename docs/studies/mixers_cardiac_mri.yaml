title: Convolution, pooling and no position encoding against attention, on cardiac MRI
dataset: cardiac_mri
folds: 10
scales: [10, all]
arms: [transformer, conv_matched, pool_max, posenc_none]
baseline: transformer
match_parameters: true
seeds: [0]
margins: {dice: 0.01}
train:
  preset: auto
  max_steps: 1500
  steps_per_epoch: 50
  mirror: false
  largest_component: true
  cpu_bfloat16: false
