"""The cost of a detector: parameters and floating-point operations."""

import copy

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode


def count_parameters(detector: nn.Module) -> int:
    """Return the number of elements in all parameters of `detector`, trainable or frozen."""
    return sum(parameter.numel() for parameter in detector.parameters())


def count_gflops(detector: nn.Module, image_size: int) -> float:
    """Return twice the multiply-adds of convolutions and matrix products, in billions.

    They are counted on a copy of `detector` in eval mode, for one (3, image_size, image_size) image.
    """
    detector = copy.deepcopy(detector).eval()
    image = next(detector.parameters()).new_zeros(1, 3, image_size, image_size)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        detector(image)
    return counter.get_total_flops() / 1e9
