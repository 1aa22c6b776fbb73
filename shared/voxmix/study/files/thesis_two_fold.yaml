# Pass --dataset. Its cases.csv needs the sites A and B, and one organ must be called rectum.
format: 1
title: "Thesis, two-fold validation within clinic A"
parts:
  A: {A1: 94, A2: 85}  # in these proportions, unless cases.csv has a column "part"
folds: [A1, A2]  # each is tested on in turn, and a scale then trains on the other
scales: [A, A+B]
arms: [transformer, conv, pool_max]
pretraining:
  B: {data: B, scales: [A]}
seeds: [0, 1, 2]  # the thesis reports one run of each
tubular: [rectum]
