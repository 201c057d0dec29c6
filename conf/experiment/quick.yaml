# @package _global_
# A short run at low resolution, to check a dataset or a module before a full study.
epochs: 5
image_size: 320
