# @package _global_
defaults:
  - /stage@fit: default
  - _self_

task:
  _target_: ablations.tasks.own.task.OwnTask
  schema: ablations.tasks.own.schema.SCHEMA
  name: own
  stages: [fit]

own:
  module: ??? # yours, with the functions model, data and loss (docs/own-model.md)
  options: {} # their arguments; add one as +own.options.NAME=VALUE
  allow_leaks: false # true makes a held-out sample in the training data a caution, not a failure
