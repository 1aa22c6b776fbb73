title: Convolution, pooling and no position encoding against attention, on hippocampus MRI
dataset: hippocampus
folds: 5
scales: [10, all]
arms: [transformer, conv_matched, pool_max, posenc_none]
baseline: transformer
match_parameters: true
seeds: {max: 2}
margins: {dice: 0.01}
train:
  preset: auto
  max_steps: 800
  steps_per_epoch: 50
  mirror: false
