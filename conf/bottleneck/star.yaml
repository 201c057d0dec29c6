# Star, StarNet's block with an element-wise product (Ma et al., 2024).
_target_: rsablate.models.bottlenecks.StarBottleneck
expansion: 3  # the ratio of the product's channels to the channels
