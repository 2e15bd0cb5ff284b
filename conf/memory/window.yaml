# The window alone.
_target_: ablations.models.video.memories.no_memory
