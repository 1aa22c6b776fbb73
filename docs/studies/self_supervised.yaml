title: Scratch against self-supervised pretraining on hippocampus MRI
dataset: hippocampus
test: 0.15
scales: [5, 20]
arms: [swin_unetr, transformer]
baseline: transformer
primary:
  - [swin_unetr, swin_unetr from unlabelled]
  - [transformer, transformer from unlabelled]
seeds: {max: 5}
pretraining:
  unlabelled:
    method: self-supervised
    dataset: hippocampus/imagesTs
    train: {max_steps: 300}
train:
  preset: cpu
  max_steps: 200
  tolerance_mm: 1
  overlap: 0.25
  mirror: false
