"""A folder of ordinary images."""

import re
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ablations.console import listing, printable, say
from ablations.data.dataset import evenly
from ablations.data.files.access import files_under
from ablations.errors import InputError

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".avif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)
DEEP_SAMPLES = re.compile(r"I;16|;16[BLN]|65535")  # in the arguments of Pillow's decoders
BITS_PER_SAMPLE, PHOTOMETRIC, WHITE_IS_ZERO = 258, 262, 0  # two TIFF tags, and a value of the second


def find_images(folder: Path, limit: int) -> list[Path]:
    """The images beneath a folder, except hidden ones. Of more than `limit`, an evenly spaced sample."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.\nGive --images a folder of images.")
    files = list(files_under(folder))
    images = [path for path in files if path.suffix.lower() in SUFFIXES]
    others = printable(listing((path.name for path in files if path.suffix.lower() not in SUFFIXES), 3))
    if not images:
        raise InputError(
            f"{folder} holds no images{f', only {others}' if others else ''}.\n"
            f"Give a folder with files that end in {', '.join(SUFFIXES)}."
        )
    if others:
        say(f"Left out, as no image of a known kind: {others}.")
    if len(images) > limit:
        say(f"Taking {limit} of the {len(images):,} images, evenly spaced. --max-images changes that.")
    return [images[index] for index in evenly(len(images), limit)]


def read_image(path: Path) -> Image.Image:
    """Read an image as a viewer shows it: upright, in 8-bit colour, and on white where it is transparent."""
    try:
        with Image.open(path) as stored:
            is_deep = any(DEEP_SAMPLES.search(str(tile[3])) for tile in stored.tile)  # until it is loaded
            image = in_8_bits(ImageOps.exif_transpose(stored), stored)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {error}.\nRemove it, or save it again.") from error
    if image.mode in ("I", "F"):
        raise InputError(f"The image {path} holds numbers without a stated white.\nSave it as an 8-bit PNG.")
    if is_deep and np.asarray(image.convert("RGB")).max() < 64:
        raise InputError(
            f"The 16-bit image {path} stays below a quarter of white: it is dark, or holds only 8 to 14 bits."
            "\nSave it in 8 bits, or scale it so that white is 65535."
        )
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def in_8_bits(image: Image.Image, stored: Image.Image) -> Image.Image:
    """Scale deep grey by the white that its file states. Pillow's own conversion would clip it at 255."""
    if not (image.mode.startswith("I;16") or (image.mode == "I" and stored.format in ("PNG", "PPM"))):
        return image
    tags = getattr(stored, "tag_v2", {})
    grey = (np.asarray(image) >> (tags.get(BITS_PER_SAMPLE, [16])[0] - 8)).astype(np.uint8)
    return Image.fromarray(255 - grey if tags.get(PHOTOMETRIC) == WHITE_IS_ZERO else grey)
