# Do smaller tiles recall better? Every sparse arm attends to 32 of 128 tokens. Sized for 2 CPU cores.
defaults:
  - override /task: own

own:
  module: ablations.sweeps.associative_recall
  options: {select: mean, tile: 8}

fit:
  batch_size: 16
  lr: 3e-3

trainer:
  validations: 4

plan:
  arms:
    tile8: []
    tile4: [own.options.tile=4]
    tile2: [own.options.tile=2]
    window: [own.options.select=recent]
    dense: [own.options.select=null]
  baseline: tile8
  metric: test/accuracy
  margin: 0.02
  tune: fit.lr
  ladder:
    short: [fit.steps=400]
    long: [fit.steps=1600]

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2,3,4
