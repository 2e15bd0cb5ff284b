"""The settings that scenes and folders of chips share. Nothing here imports a reader."""

from ablations.config.rules import COUNT, NULL, PATH, POSITIVE, SWITCH, Rule, list_of, one_of, whole

# conf/eval.yaml has these for any data.
FILES = ("image", "labels", "train_labels", "test_labels", "wavelengths", "root", "splits")
IMAGE_RULES = {
    **dict.fromkeys(FILES, PATH | NULL),
    **dict.fromkeys(["gap", "split_seed"], whole(0)),
    "window": COUNT,
    "allow_leaks": SWITCH,
    "block": COUNT | NULL,
    "train_bands": one_of("id", "all") | NULL,
    "resolution_m": POSITIVE | NULL,
    "band_axis": one_of("first", "middle", "last") | NULL,
    "unlabelled": list_of(Rule(lambda code: type(code) is int, ""), "a list of class codes, such as [0]"),
}
# The keys of the built-in image data sets. `ImageDataset.identity` hashes what they select, and no path.
IMAGE_KEYS = (
    *("image", "root", "splits", "wavelengths", "variable", "band_axis", "resolution_m", "cache", "cache_gb"),
    *(f"{part}labels{end}" for part in ("", "train_", "test_") for end in ("", "_variable")),
    *("window", "block", "gap", "split_seed", "unlabelled", "task", "quadrants", "statistics", "allow_leaks"),
)
