# @package _global_
defaults:
  - /stage@fit: default
  - _self_

task:
  _target_: largest.Largest
  name: largest
  stages: [fit]

pooling: mean
data:
  length: 8
fit:
  steps: 200
  lr: 3e-2
