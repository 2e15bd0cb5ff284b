# Five arms, each at its own learning rate, fill in masked cells of a real cube.
# Takes any `data`. Sized for 2 CPU cores.
defaults:
  - override /task: infill

plan:
  varies: [attn]
  baseline: less
  margin: 0.005
  tune: finetune.lr

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      attn: less,full,additive,axial,mean
      seed: 0,1,2,3,4
