"""A folder of ordinary images."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ablations.console import printable, say
from ablations.data.files.access import files_under
from ablations.errors import InputError
from ablations.reports.wording import counted, listing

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


def find_images(folder: Path, most: int) -> list[Path]:
    """The images beneath a folder, except hidden ones. Of more than `most`, an evenly spaced sample."""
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
    if len(images) > most:
        say(
            f"Taking {most} of the {counted(len(images), 'image')}, evenly spaced. --max-images changes that."
        )
        return [images[index * len(images) // most] for index in range(most)]
    return images


def read_image(path: Path) -> Image.Image:
    """Read an image as a viewer shows it: upright, in 8-bit colour, and on white where it is transparent."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {error}.\nRemove it, or save it again.") from error
    # Pillow's own conversion would clip deeper values at 255, and so give a white image.
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise InputError(
            f"The image {path} holds numbers without a stated white.\nSave it as an 8-bit or 16-bit PNG."
        )
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
