# Pass --dataset. Its cases.csv needs the sites A, B and C, and one organ must be called rectum.
format: 1
title: "Thesis, side experiments: nnU-Net, size and layer norm"
test: C
parts:
  A: {A1: 94, A2: 85}  # in these proportions, unless cases.csv has a column "part"
scales: [A2, A1, A, A2+B, A1+B, A+B]
arms: [transformer, unet, transformer_s, transformer_l, transformer_no_ln, conv]
compare: [[conv, transformer_l]]
seeds: [0, 1, 2]  # the thesis reports one run of each
tubular: [rectum]
