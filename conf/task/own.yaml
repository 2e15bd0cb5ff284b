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
  tests: [] # further splits of data(), each scored as test/NAME/loss
  allow_lookahead: false # true compares arms that see later positions with arms that do not
  allow_leaks: false # true makes a held-out sample in the training data a warning, not a failure
