# Seconds on one CPU core. All arms share it; plan.tune gives each its own learning rate.
model:
  dim: 32
  depth: 2
  num_heads: 2
  mlp_ratio: 2.0
finetune:
  steps: 600
  batch_size: 16
  lr: 2e-2
