"""Heat maps of the features that the head receives."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from rsablate.data.dataset import Dataset
from rsablate.data.views import Views, load_views
from rsablate.evaluation.detection import compute_view_windows
from rsablate.evaluation.inference import convert_to_images
from rsablate.evaluation.samples import select_sample_images
from rsablate.models.detector import Detector

MAP_LONG_SIDE = 160


@torch.inference_mode()
def compute_activation_maps(detector: Detector, dataset: Dataset, image_size: int) -> dict[str, np.ndarray]:
    """Compute a heat map for each sample image of the scored split.

    Args:
        detector: in eval mode.
        dataset: provides the images.
        image_size: side of the detector's input, in pixels.

    Returns:
        The arrays of activations.npz: `images` (N,) holds the image names, and `map_<i>` is a float16 map in
        [0, 1] that covers image i and has a long side of `MAP_LONG_SIDE`.
    """
    views = load_views(dataset, dataset.scored_split, image_size)
    image_indices = select_sample_images(dataset)
    maps = {f"map_{i}": _compute_image_map(detector, views, index) for i, index in enumerate(image_indices)}
    return {"images": np.array(dataset.images["image"].iloc[image_indices].tolist()), **maps}


def _compute_image_map(detector: Detector, views: Views, image_index: int) -> np.ndarray:
    """Return the maximum over the maps of an image's views, normalized to [0, 1]."""
    view_indices = np.flatnonzero(views.image_index == image_index)
    windows = compute_view_windows(views)[view_indices]
    windows = (windows * MAP_LONG_SIDE / windows.max()).round().astype(int)
    windows[:, 2:] = np.maximum(windows[:, 2:], windows[:, :2] + 1)
    image_map = torch.zeros(windows[:, 3].max(), windows[:, 2].max())
    for index, (left, top, right, bottom) in zip(view_indices, windows.tolist(), strict=True):
        width, height = views.sizes[index]
        view_map = _compute_view_map(detector, views.pixels[index : index + 1])[..., :height, :width]
        view_map = interpolate(view_map, (bottom - top, right - left), mode="bilinear", antialias=True)[0, 0]
        image_map[top:bottom, left:right].clamp_(min=view_map)
    image_map -= image_map.min()
    return (image_map / image_map.max().clamp(min=1e-12)).numpy().astype(np.float16)


def _compute_view_map(detector: Detector, pixels: np.ndarray) -> Tensor:
    """Return (1, 1, S, S): the root mean square over the channels, averaged over the pyramid levels."""
    features = detector.features(convert_to_images(pixels, next(detector.parameters()).device))
    magnitudes = [level.square().mean(dim=1, keepdim=True).sqrt() for level in features]
    resized = [interpolate(level, pixels.shape[1:3], mode="bilinear") for level in magnitudes]
    return torch.stack(resized).mean(dim=0).cpu()
