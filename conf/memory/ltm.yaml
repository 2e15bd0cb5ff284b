# The window, and the top-k tiles of the whole past.
_target_: ablations.models.video.memories.TileMemory
topk: ${ltm.topk}
tile: ${ltm.tile}
select: ${oc.select:ltm.select,mean}
backend: ${ltm.backend}
