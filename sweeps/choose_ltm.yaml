# Which top-k and tile cost least and lose nothing against dense attention? Sized for 2 CPU cores.
defaults:
  - override /task: video

trainer:
  validations: 1

plan:
  varies: [memory, ltm.topk, ltm.tile]
  baseline: dense
  margin: 0.5 # dB
  choose: cheapest
  cost: padded_flops # with the ranking, and the kernel's padding

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      memory: dense,ltm
      ltm.topk: 2,4,8
      ltm.tile: "[1,1,2],[1,2,2],[1,2,4]"
      seed: 0,1,2,3,4
