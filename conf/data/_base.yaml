# Keys common to all datasets. See docs/data.md.
kind: ???
root: null
# auto: the predefined split, else grouped. grouped: overlapping images stay in one split. random: by image.
split: auto
# Relative sizes of train, val and test in a generated split.
ratios: [8, 2, 0]
split_seed: 0
# Train on train + val and score on test, as DIOR papers do.
train_on_val: false
# Class names in id order. They override the names in the dataset's files.
class_names: null
# The classes to train on and score, in id order. Objects of other classes are background. null: all classes.
keep_classes: null
# Groups of images that are also scored separately, such as {night: lists/night.txt, port: 'port_*'}.
# Each is a list file, a COCO file, a directory or a wildcard pattern, relative to root.
subsets: null
# For 16-bit and multi-band images: the 1-based bands to use as red, green and blue,
# and the values that map to 0 and 255 (null: each image's range without masked pixels and outliers).
bands: null
value_range: null
# Split large scenes into tiles of this side, in original pixels, that overlap by at least this fraction.
tile_size: null
tile_overlap: 0.2
