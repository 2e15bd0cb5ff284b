# @package _global_
defaults:
  - _self_
  - /attn: less
  - /fusion: calibrated
  - /ltm: spectral_cpu
  - /model: tiny
  - /data: indian_pines

task:
  _target_: ablations.tasks.spectral.task.SpectralTask
  schema: ablations.tasks.spectral.schema.SCHEMA
  name: spectral
  stages: [pretrain, finetune]

init_from: null # a run's folder or a LESSViT checkpoint, in place of pretraining

# The model's size adds the widths, and each stage's steps, batch size and learning rate.
model:
  patch_size: 2
  layer_scale: 1.0
  mlp_drop: 0.0
  positions: rotary # or absolute
  rope_base: 100.0
  rope_period: null # of the fastest spatial rotation, in patches; null is half the image
  wavelength_range_nm: [400.0, 2500.0]
  wavelength_code: 0.5 # its amplitude; 0 leaves it out
  attention_radius_m: null
  input_scaling: standard # or clipped

pretrain:
  epochs: null # counts when steps is null
  optimizer: adamw # or muon
  betas: [0.9, 0.95]
  weight_decay: 0.05
  warmup: 0.05
  clip: 1.0
  band_share: [0.2, 0.3] # of the training bands, drawn for each step
  hidden_bands: 0.75
  hidden_patches: 0.75
  random_crops: true
  flips: true
  mosaic: null # the side of the random crops that a sample is put together from

finetune:
  epochs: null
  optimizer: adamw
  betas: [0.9, 0.999]
  weight_decay: 0.01
  warmup: 0.2
  clip: 1.0
  band_share: [1.0, 1.0]
  random_crops: true
  flips: true
  mosaic: null
  readout: mean # or cls
  head: linear # or conv: doublings and convolutions, with BatchNorm
  norm_pieces: 1 # that BatchNorm uses this many equal sub-batches
  dropout: true # false turns off every dropout, and drop-path
  freeze_encoder: false # true trains the head alone
