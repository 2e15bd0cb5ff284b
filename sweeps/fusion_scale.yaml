# Does the starting scale of additive fusion matter? `less` is the baseline.
plan:
  varies: [attn, fusion_init_scale]
  baseline: less
  margin: 0.01

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      attn: less,additive
      fusion_init_scale: auto,0.1,1.0,3.0
      seed: 0,1,2,3,4
