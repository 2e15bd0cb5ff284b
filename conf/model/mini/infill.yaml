# As for the synthetic task. The learning rate is not tuned.
defaults:
  - /model/mini/synthetic@_here_
