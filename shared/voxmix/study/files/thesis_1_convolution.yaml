# Pass --dataset. Its cases.csv needs the sites A, B and C, and one organ must be called rectum.
format: 1
title: "Thesis, experiment 1: attention against convolution"
test: C
parts:
  A: {A1: 94, A2: 85}  # in these proportions, unless cases.csv has a column "part"
scales: [A2, A1, A, A2+B, A1+B, A+B]
arms: [transformer, conv, transformer_s, conv_s]  # add conv_matched for equal sizes
compare: [[conv_s, transformer_s], [conv_s, conv]]
pretraining:
  B: {data: B, scales: [A2, A1, A]}
seeds: [0, 1, 2]  # the thesis reports one run of each
tubular: [rectum]
