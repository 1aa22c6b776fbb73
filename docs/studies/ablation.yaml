title: Transformer ablation on hippocampus MRI
dataset: hippocampus
test: 0.15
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
primary:
  - [unetr, unetr ablated]
  - [swin_unetr_small, swin_unetr_small ablated]
  - [transbts, transbts ablated]
  - [cotr, cotr ablated]
  - [nnformer, nnformer ablated]
  - [transunet, transunet ablated]
  - [transfuse, transfuse ablated]
  - [utnet, utnet ablated]
seeds: {max: 5}
metrics: [dice, surface_dice]
train:
  preset: cpu
  max_steps: 300
  tolerance_mm: 1
  overlap: 0.25
  mirror: false
