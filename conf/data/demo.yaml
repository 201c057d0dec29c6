# @package _global_
# Synthetic scenes, with an image size and schedule that let a sweep finish in minutes on a CPU.
defaults:
  - _base@data
  - _self_

data:
  kind: demo

image_size: 96
epochs: 8
