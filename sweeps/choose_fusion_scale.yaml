# Which starting scale should additive fusion have, each at its own learning rate? `less` is the baseline.
# Sized for 2 CPU cores.
defaults:
  - override /task: infill

plan:
  varies: [attn, fusion_init_scale]
  baseline: less
  margin: 0.005
  tune: finetune.lr
  choose: best

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      attn: less,additive
      fusion_init_scale: auto,0,0.1,0.3,1,3,10,30
      seed: 0,1,2,3,4
