# The widths of ViT-B. The learning rate is not tuned.
model:
  dim: 768
  depth: 12
  num_heads: 12
  mlp_ratio: 4.0
finetune:
  steps: 2000
  batch_size: 64
  lr: 1e-3
