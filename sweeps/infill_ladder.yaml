# Does the verdict of `infill` last? Its first rung is that study, whose runs it reuses. Sized for 2 CPU cores.
defaults:
  - infill
  - _self_

plan:
  ladder:
    short: [finetune.steps=600]
    medium: [finetune.steps=1200, model.dim=48, model.num_heads=3]
    long: [finetune.steps=2400, model.dim=64, model.num_heads=4]
