# A network from timm, pretrained by default (Wightman, 2019).
_target_: rsablate.models.backbones.TimmBackbone
name: mobilenetv4_conv_small.e2400_r224_in1k  # a timm model, with or without the tag of its weights
pretrained: true            # true downloads the weights, false starts from random ones, and a path names a local file
learning_rate_factor: null  # scales the network's learning rate; null is 0.1 with pretrained weights, else 1
