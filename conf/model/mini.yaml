defaults:
  - mini@_global_: ${task}
