# As for the synthetic task. The rate is not tuned.
defaults:
  - /model/base/synthetic@_here_
