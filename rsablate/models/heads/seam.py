"""A head with the SEAM of "YOLO-FaceV2: A Scale and Occlusion Aware Face Detector" (Yu et al., 2022)."""

from torch import nn

from rsablate.models.attention.seam import SEAM
from rsablate.models.blocks import Conv
from rsablate.models.heads.anchor_free import AnchorFreeHead


class SEAMHead(AnchorFreeHead):
    """YOLOv8's head, with SEAM instead of the second convolution of every box and class branch."""

    revision = 1

    def make_box_layers(self, in_channels: int, width: int) -> list[nn.Module]:
        return [Conv(in_channels, width, 3, activation=self.activation), SEAM(width)]
