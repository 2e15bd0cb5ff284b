# The top-k tiles of the whole past, without the window.
defaults:
  - ltm
  - _self_

_target_: ablations.models.video.memories.LoneTileMemory
