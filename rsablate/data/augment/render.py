"""Render a `BatchPlan` to network inputs: with OpenCV on the host, or with tensor operations on a device."""

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rsablate.data.augment.plan import BatchPlan, Mosaics
from rsablate.data.views import PAD_VALUE

OPENCV_HUE_RANGE = 180
# The offsets of red, green and blue on the six-sector hue circle, in the HSV to RGB formula.
HUE_SECTOR_OFFSETS = np.array([5.0, 3.0, 1.0], np.float32).reshape(1, 3, 1, 1)


def paste_mosaics(
    canvases: np.ndarray | Tensor, pixels: np.ndarray | Tensor, sizes: np.ndarray, mosaics: Mosaics
) -> None:
    """Copy the views of each mosaic onto its canvas, in place.

    Args:
        canvases: (K, 2S, 2S, 3) uint8 output.
        pixels: (N, S, S, 3) uint8 views: an array if `canvases` is one, else a tensor on the same device.
        sizes: (N, 2) width and height of each view's content.
        mosaics: The layout of the K mosaics.
    """
    canvases[:] = PAD_VALUE
    starts = mosaics.origins.clip(0, canvases.shape[1])
    ends = (mosaics.origins + sizes[mosaics.sources]).clip(0, canvases.shape[1])
    regions = np.dstack([starts, ends, starts - mosaics.origins, ends - mosaics.origins])
    for mosaic, tile in np.argwhere((ends > starts).all(2)).tolist():
        x1, y1, x2, y2, left, top, right, bottom = regions[mosaic, tile].tolist()
        source = int(mosaics.sources[mosaic, tile])
        canvases[mosaic, y1:y2, x1:x2] = pixels[source, top:bottom, left:right]


def render_on_host(canvases: np.ndarray, plan: BatchPlan) -> Tensor:
    """Apply the warp, mixup and color jitter with OpenCV, which on a CPU is faster than `grid_sample`.

    Args:
        canvases: (K, 2S, 2S, 3) uint8 output of `paste_mosaics`.
        plan: The batch's plan.

    Returns:
        (B, 3, S, S) float32 images in [0, 1], channels-last.
    """
    batch_size, side = len(plan.color_gains), canvases.shape[1] // 2
    images = np.empty((len(canvases), side, side, 3), np.uint8)
    for canvas, matrix, image in zip(canvases, plan.mosaics.matrices, images, strict=True):
        opencv_matrix = matrix.copy()  # OpenCV puts pixel centers, not edges, at integers
        opencv_matrix[:, 2] += matrix[:, :2].sum(1) / 2 - 0.5
        cv2.warpAffine(canvas, opencv_matrix, (side, side), image, borderValue=(PAD_VALUE,) * 3)
    for index, weight, second in zip(
        plan.mixup_indices, plan.mixup_weights, images[batch_size:], strict=True
    ):
        cv2.addWeighted(images[index], 1 - weight, second, weight, 0, images[index])

    lookup_tables = np.rint(np.arange(256)[:, None] * plan.color_gains[:, None])
    lookup_tables[..., 0] %= OPENCV_HUE_RANGE
    for image, table in zip(images[:batch_size], lookup_tables.clip(0, 255).astype(np.uint8), strict=True):
        cv2.cvtColor(cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), table[None]), cv2.COLOR_HSV2RGB, image)
    return torch.from_numpy(images[:batch_size]).permute(0, 3, 1, 2) / 255


def render_on_device(canvases: Tensor, plan: BatchPlan) -> Tensor:
    """Apply the warp, mixup and color jitter with batched tensor operations that never synchronize.

    The arguments and result are those of `render_on_host`, on the device of `canvases`.
    """
    batch_size, side, device = len(plan.color_gains), canvases.shape[1] // 2, canvases.device
    theta = copy_to_device(_compute_grid_matrices(plan.mosaics.matrices, side), device)
    grid = functional.affine_grid(theta, [len(canvases), 3, side, side], align_corners=False)
    # Subtracting PAD_VALUE makes the zero padding of `grid_sample` equal to the pad color.
    warped = functional.grid_sample(
        canvases.permute(0, 3, 1, 2) - float(PAD_VALUE), grid, align_corners=False
    )
    images = warped[:batch_size]
    if len(plan.mixup_indices):
        indices = copy_to_device(plan.mixup_indices, device)
        weights = copy_to_device(plan.mixup_weights.astype(np.float32), device).view(-1, 1, 1, 1)
        images.index_copy_(0, indices, images.index_select(0, indices).lerp_(warped[batch_size:], weights))
    gains = copy_to_device(plan.color_gains.astype(np.float32), device)
    jittered = _jitter_color(images.add_(PAD_VALUE).div_(255), gains)
    return jittered.contiguous(memory_format=torch.channels_last)


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device` asynchronously, through pinned memory on CUDA."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _compute_grid_matrices(matrices: np.ndarray, side: int) -> np.ndarray:
    """Invert (K, 2, 3) canvas-to-input `matrices` for `affine_grid`, in coordinates of [-1, 1]."""
    inverse = np.linalg.inv(matrices[:, :, :2])
    input_center_on_canvas = inverse @ (side / 2 - matrices[:, :, 2:])
    return np.dstack([inverse / 2, input_center_on_canvas / side - 1]).astype(np.float32)


def _jitter_color(images: Tensor, gains: Tensor) -> Tensor:
    """Multiply the hue, saturation and value of (B, 3, S, S) RGB `images` by (B, 3) `gains`."""
    hue_gain, saturation_gain, value_gain = gains.view(-1, 3, 1, 1).split(1, dim=1)
    red, green, blue = images.split(1, dim=1)
    minimum, value = images.aminmax(dim=1, keepdim=True)
    chroma = value - minimum
    sector = torch.where(
        value == red,
        green - blue,
        torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    )
    hue = (sector / chroma.clamp_min(1e-6)).remainder_(6).mul_(hue_gain)
    saturation = (chroma / value.clamp_min(1e-6)).mul_(saturation_gain).clamp_max_(1)
    value = (value * value_gain).clamp_max_(1)
    phase = (hue + copy_to_device(HUE_SECTOR_OFFSETS, images.device)).remainder_(6)
    attenuation = phase.sub_(2).abs_().neg_().add_(2).clamp_(0, 1)
    return torch.addcmul(value, attenuation, value * saturation, value=-1)
