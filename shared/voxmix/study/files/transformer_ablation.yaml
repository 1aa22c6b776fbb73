# The design of Roy et al. (arXiv 2304.04225), who ran it on KiTS21 and on 90 abdominal scans.
#   voxmix study transformer_ablation OUT --dataset DATA --dry-run
# Each ablated arm is compared with its whole network, and every arm with the baseline.
format: 1
title: Does each network use its Transformer?
folds: 5
arms:
  - unet
  - unetr
  - {bundle: unetr, ablate: true}
  - swin_unetr_small
  - {bundle: swin_unetr_small, ablate: true}
  - transbts
  - {bundle: transbts, ablate: true}
  - cotr
  - {bundle: cotr, ablate: true}
  - nnformer
  - {bundle: nnformer, ablate: true}
  - transunet
  - {bundle: transunet, ablate: true}
  - transfuse
  - {bundle: transfuse, ablate: true}
  - utnet
  - {bundle: utnet, ablate: true}
baseline: unet
# The paper trains each fold once. A verdict needs the spread between seeds too.
seeds: [0, 1, 2]
metrics: [dice, surface_dice]
train:
  max_epochs: 1000
  batch_size: 2
  tolerance_mm: 1
