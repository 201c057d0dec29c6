"""The detector as it is scored and timed: fused, channels-last, decoded in float32."""

import numpy as np
import torch
from torch import Tensor

from rsablate.models.detector import Detector, fuse_detector

AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Inference:
    """Holds its own copy of the detector, on the same device."""

    def __init__(self, detector: Detector, precision: str) -> None:
        self.detector = fuse_detector(detector).to(memory_format=torch.channels_last)
        self.device = next(self.detector.parameters()).device
        self.needs_nms = detector.head.needs_nms
        self.autocast_dtype = AUTOCAST_DTYPES.get(precision)

    @torch.inference_mode()
    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Images (B, 3, H, W) in 0..1 to boxes (B, A, 4) and scores (B, A, classes)."""
        with torch.autocast(self.device.type, self.autocast_dtype, enabled=self.autocast_dtype is not None):
            maps = self.detector(images)
        if self.autocast_dtype == torch.float16 and not all(level.isfinite().all() for level in maps):
            maps = self.detector(images)  # in float32; after an overflow the batch would have no detections
        return self.detector.head.decode(maps)


def convert_to_images(pixels: np.ndarray, device: torch.device) -> Tensor:
    """Pixels (B, H, W, 3) uint8 as a channels-last batch (B, 3, H, W) in 0..1."""
    return torch.tensor(pixels, device=device).permute(0, 3, 1, 2).float().div_(255)
