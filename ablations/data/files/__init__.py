"""Readers for the files that users bring. Whatever is wrong with one is an InputError that names it."""

from ablations.data.files.cameras import read_minecraft, read_real_estate
from ablations.data.files.class_map import write_class_map
from ablations.data.files.opening import open_image
from ablations.data.files.video import Video, open_video

__all__ = ["Video", "open_image", "open_video", "read_minecraft", "read_real_estate", "write_class_map"]
