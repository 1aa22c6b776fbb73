# Averaging over the last quarter of each run changed Dice by +0.0003 (-0.002 to +0.003). The SD of the difference from
# the copy was 0.006 instead of 0.008, which five seeds cannot tell apart. The rate falls to zero anyway.
title: Averaged weights against the last ones, on hippocampus MRI
dataset: hippocampus
test: 0.15
scales: [10]
arms:
  - conv
  - copy: {bundle: conv, weights_seed: 1}
  - averaged:
      bundle: conv
      +train#handlers: [{_target_: averaging.AverageWeights, steps: 250}]
  - averaged_copy:
      bundle: conv
      weights_seed: 1
      +train#handlers: [{_target_: averaging.AverageWeights, steps: 250}]
compare: [[averaged_copy, averaged]]
seeds: [0, 1, 2, 3, 4]
train: {preset: auto, max_steps: 250, steps_per_epoch: 25, cpu_bfloat16: true, mirror: false}
