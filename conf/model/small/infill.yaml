# As for the synthetic task. The rate is not tuned.
defaults:
  - /model/small/synthetic@_here_
