# As for the synthetic task. The learning rate is not tuned.
defaults:
  - /model/small/synthetic@_here_
