# The window, and as many tiles as `ltm`, chosen by chance.
_target_: ablations.models.video.memories.RandomMemory
topk: ${ltm.topk}
tile: ${ltm.tile}
backend: ${ltm.backend}
