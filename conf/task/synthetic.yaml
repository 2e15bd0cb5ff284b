# @package _global_
defaults:
  - _self_
  - /attn: less
  - /fusion: calibrated
  - /ltm: spectral_cpu
  - /model: tiny
  - /data: recall

task:
  _target_: ablations.tasks.synthetic.task.SyntheticTask
  schema: ablations.tasks.synthetic.schema.SCHEMA
  name: synthetic
  stages: [finetune] # the only stage; it starts from scratch

# The model's size adds the widths, and the steps, batch size and learning rate.
model:
  bare: auto # one block, no MLP and no final norm; auto is true for data=parity
  layer_scale: 1.0
  drop_path: 0.0
  positions: rotary # or absolute
  rope_base: 100.0
  rope_period: 8
  wavelength_range_nm: [400.0, 2500.0]
  wavelength_code: 0.0

finetune:
  epochs: null # counts when steps is null
  optimizer: muon # or adamw
  betas: [0.9, 0.95]
  weight_decay: 0.01
  warmup: 0.05
  clip: 1.0
