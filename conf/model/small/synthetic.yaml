# The widths of ViT-S. The learning rate is not tuned.
model:
  dim: 384
  depth: 12
  num_heads: 6
  mlp_ratio: 4.0
finetune:
  steps: 2000
  batch_size: 64
  lr: 1e-3
