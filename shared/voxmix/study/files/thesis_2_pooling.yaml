# Pass --dataset. Its cases.csv needs the sites A, B and C, and one organ must be called rectum.
format: 1
title: "Thesis, experiment 2: attention against pooling"
test: C
parts:
  A: {A1: 94, A2: 85}  # in these proportions, unless cases.csv has a column "part"
scales: [A2, A1, A, A2+B, A1+B, A+B]
arms: [transformer, pool_max, pool_avg]
compare: [[pool_max, pool_avg]]
pretraining:
  B: {data: B, scales: [A2, A1, A], arms: [transformer, pool_max]}
seeds: [0, 1, 2]  # the thesis reports one run of each
tubular: [rectum]
