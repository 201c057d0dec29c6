"""SPD-Conv (Sunkara and Luo, 2022).

"No More Strided Convolutions or Pooling: A New CNN Building Block for Low-Resolution Images and Small
Objects".
"""

from rsablate.models.blocks import Focus


class SpaceToDepthConv(Focus):
    """Move each 2×2 block of pixels into the channels, then apply a `Conv` of size `kernel` at stride 1."""

    revision = 1
