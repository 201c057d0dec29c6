# GAM, global attention without pooling (Liu et al., 2021).
_target_: rsablate.models.attention.GlobalAttention
reduction: 4  # the ratio of the channels to the hidden channels
kernel: 7     # the kernel size of the two convolutions
groups: 1     # of the convolutions; 4 is the light variant
