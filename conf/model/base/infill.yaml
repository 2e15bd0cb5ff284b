# As for the synthetic task. The learning rate is not tuned.
defaults:
  - /model/base/synthetic@_here_
