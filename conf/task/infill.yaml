# @package _global_
defaults:
  - _self_
  - /attn: less
  - /fusion: calibrated
  - /ltm: spectral_cpu
  - /model: tiny
  - /data: indian_pines
  - optional infill@_global_: ${data} # how this task cuts the built-in kinds of data

task:
  _target_: ablations.tasks.infill.task.InfillTask
  schema: ablations.tasks.infill.schema.SCHEMA
  name: infill
  stages: [finetune] # the only stage; it starts from scratch

infill:
  hide: cells # or bands, or patches
  share: 0.5 # of those, in each sample
  bands: auto # drawn for each sample; auto is 16, or all of a cube with fewer

# The model's size adds the widths, and the steps, batch size and learning rate.
model:
  patch_size: 2
  layer_scale: 1.0
  drop_path: 0.0
  positions: rotary # or absolute
  rope_base: 100.0
  rope_period: 8
  wavelength_range_nm: [400.0, 2500.0]
  wavelength_code: 0.5

finetune:
  epochs: null # counts when steps is null
  optimizer: muon # or adamw
  betas: [0.9, 0.95]
  weight_decay: 0.01
  warmup: 0.05
  clip: 1.0

evaluation:
  batch_size: 64
trainer:
  validations: 2
