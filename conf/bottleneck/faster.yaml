# Faster, FasterNet's block with a partial convolution (Chen et al., 2023).
_target_: rsablate.models.bottlenecks.FasterBottleneck
reduction: 4  # the partial convolution takes the channels divided by this
expansion: 2  # the ratio of the hidden channels to the channels
