# @package _global_
defaults:
  - _self_
  - /memory: ltm
  - /ltm: video_cpu
  - /model: tiny
  - /data: flights

task:
  _target_: ablations.tasks.video.task.VideoTask
  schema: ablations.tasks.video.schema.SCHEMA
  name: video
  stages: [finetune] # the only stage; it starts from scratch

# The model's size adds `model`, and the steps, batch size and learning rate.
finetune:
  epochs: null # counts when steps is null
  optimizer: adamw # or muon
  betas: [0.9, 0.95]
  weight_decay: 0.01
  warmup: 0.05
  clip: 1.0
