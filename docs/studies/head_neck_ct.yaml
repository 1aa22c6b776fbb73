title: Token mixers and position encoding on head and neck CT
dataset: head_neck_ct
test: 0.2
scales: [5, 20, all]
arms: [transformer, conv_matched, pool_max, posenc_none]
baseline: transformer
seeds: [0, 1, 2]
tubular: [spinal_cord]
train:
  preset: cpu
  max_steps: 450
  steps_per_epoch: 25
  learning_rate: 0.008
  spacing: [5, 4, 4]
  patch_size: [16, 32, 32]
  ct_window: [-200, 400]
  foreground_share: 0.8
  augment: 0
  embed_width: 16
  width: 16
  overlap: 0.25
  mirror: false
