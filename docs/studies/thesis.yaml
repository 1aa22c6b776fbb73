# Run a copy of this file from the folder that holds the three data sets.
#
# thesis_runs.tar.xz holds the scores and records of all runs, without weights or masks. Unpack it into OUT, and
# 'voxmix study thesis.yaml OUT --report_only' writes the report.
#
# The primary comparisons are the thesis's three claims. The study has twelve hours of two cores. What these runs leave
# goes to doubling a data set's seeds, in the order below, as far as each doubling fits. That depends on the pilot's
# lengths and the runs' times alone, never on a test score.
title: Convolution, pooling and no position encoding against attention
datasets:
  cardiac MRI: {dataset: cardiac_mri, folds: 3}
  head-and-neck CT: {dataset: head_neck_ct, folds: 3}
  prostate MRI:
    dataset: prostate_mri
    test: HK
    seeds: [0, 1, 2]
    metrics: [dice]
    notes: The voxel size of this copy of PROMISE12 is a placeholder, so only Dice is reported.
scales: [8, all]
arms: [transformer, conv_matched, pool_max, posenc_none]
baseline: transformer
primary: [[conv_matched, transformer, all], [pool_max, transformer, 8], [posenc_none, transformer, all]]
match_parameters: true
seeds: [0]
margins: {dice: 0.01}
pilot: {min_steps: 2000, max_steps: 4000}
train: {preset: auto, mirror: false}
