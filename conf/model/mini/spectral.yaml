# About a million parameters in the encoder, trained like the small size. The rates are not tuned.
defaults:
  - /model/small@_here_: spectral
  - _self_

model:
  dim: 128
  depth: 6
  num_heads: 4
decoder:
  dim: 128
  depth: 2
  num_heads: 4
pretrain:
  lr: 5e-4
finetune:
  lr: 1e-3
