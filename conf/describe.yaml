# It takes the keys of train, so that any train command can be described unchanged, and these:
defaults:
  - train
  - _self_

num_classes: 80  # it is not read from the data
image_size: 640  # also with the demo data
out: null        # a directory in which the network is drawn, as network.svg and network.pdf
json: false      # true prints one JSON object and nothing else
