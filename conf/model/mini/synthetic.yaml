# About a million parameters. The learning rate is not tuned.
model:
  dim: 128
  depth: 6
  num_heads: 4
  mlp_ratio: 4.0
finetune:
  steps: 2000
  batch_size: 32
  lr: 3e-3
