# It takes the keys of train, so that any variant, precision and batch size can be checked, and these:
defaults:
  - train
  - _self_

image_size: null  # null is 640 on a GPU and 320 on a CPU
