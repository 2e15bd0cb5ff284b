# @package _global_
# A folder of your images and masks (docs/data.md).
data:
  _target_: ablations.data.chips.Chips
  root: ??? # holds images/ and labels/
  splits: null # the folder of train.txt, val.txt and test.txt; by default root/splits or root, else a seeded split
  wavelengths: null # a text or CSV file of band centres, in place of the images' own
  variable: null # the cube's name, in files of several arrays
  labels_variable: null
  band_axis: null # first, middle or last, for bare arrays
  unlabelled: [0] # codes that are no class
  resolution_m: null # by default the first image's own, else 30
  window: 4 # the side of a model input
  split_seed: 0
  allow_leaks: false # true lets held-out chips overlap training chips on the map
  train_bands: id # or all, which leaves no band unseen

# Each part of a mosaic would open another file.
pretrain:
  mosaic: null
finetune:
  mosaic: null
