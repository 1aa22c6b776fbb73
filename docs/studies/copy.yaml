title: An arm against a copy of itself with other initial weights, on hippocampus MRI
dataset: hippocampus
test: 0.15
scales: [10]
arms:
  - conv
  - copy: {bundle: conv, weights_seed: 1}
seeds: [0, 1, 2, 3, 4]
train: {preset: auto, max_steps: 250, steps_per_epoch: 25, cpu_bfloat16: true, mirror: false}
