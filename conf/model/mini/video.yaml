# About a million parameters, with the memory and data of the tiny size. The learning rate is not tuned.
defaults:
  - /model/tiny@_here_: video
  - _self_

model:
  dim: 128
  depth: 4
  num_heads: 4
finetune:
  steps: 2000
  batch_size: 8
  lr: 2e-3
