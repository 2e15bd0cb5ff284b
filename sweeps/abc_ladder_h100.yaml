# Does the verdict of `abc_h100` hold from a million parameters to ViT-B? Takes any `data`.
# Launch it with hydra/launcher=slurm_h100.
defaults:
  - override /model: mini

data:
  window: ${product:4,${model.patch_size}} # 4 x 4 patches, as published
trainer:
  accumulate: auto
attn:
  attn_drop: 0.1

plan:
  varies: [attn]
  baseline: less
  margin: 0.01
  tune: finetune.lr
  ladder:
    mini: [model=mini]
    small: [model=small]
    base: [model=base]

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      attn: less,full,additive
      seed: 0,1,2,3,4
