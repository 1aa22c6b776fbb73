# At most 129 runs of 4,000 steps. Five folds or seeds are the fewest with which a verdict is within reach.
title: Convolution, pooling and no position encoding against attention
datasets:
  cardiac MRI: {dataset: cardiac_mri, folds: 5, scales: [7, all]}
  head-and-neck CT: {dataset: head_neck_ct, folds: 5, scales: [10, all]}
  prostate MRI:
    dataset: prostate_mri
    test: HK
    scales: [6, all]
    seeds: [0, 1, 2, 3, 4]
    metrics: [dice]
    notes: The voxel size of this copy of PROMISE12 is a placeholder, so only Dice is reported.
arms: [transformer, conv_matched, pool_max, posenc_none]
baseline: transformer
match_parameters: true
seeds: [0]
margins: {dice: 0.01}
pilot: {min_steps: 1000, max_steps: 4000}
train: {preset: auto, mirror: false}
