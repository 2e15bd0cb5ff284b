# As for the synthetic task. The rate is not tuned.
defaults:
  - /model/mini/synthetic@_here_
