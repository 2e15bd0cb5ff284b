# The window, and every token of the whole past.
_target_: ablations.models.video.memories.DenseMemory
