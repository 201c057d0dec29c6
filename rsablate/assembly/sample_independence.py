"""Check that a module's output for an image, in evaluation mode, depends on that image alone.

Otherwise scores would depend on the batch size, the order of the images or chance.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from rsablate.assembly.capture_blockers import get_generator_states
from rsablate.errors import UserError

# Relative to the largest output. Batches of one shape run the same kernels, so valid modules match closely.
TOLERANCE = 1e-4


@torch.no_grad()
def check_sample_independence(module: nn.Module, label: str, inputs: tuple[Any, ...]) -> None:
    """Reject `module` if it is random or mixes samples, and modify its weights.

    Args:
        module: a copy of the module to check.
        label: its name in error messages.
        inputs: arguments of its `forward` for a batch of two. Only their shapes are used.
    """
    module.eval()
    for parameter in module.parameters():
        if parameter.is_floating_point() and not parameter.any():  # a zero gain would hide its branch
            parameter.normal_(0, 0.1)
    batch, other_batch = (tree_map_only(Tensor, torch.randn_like, inputs) for _ in range(2))

    def run_module(replaced_index: int | None = None) -> list[Tensor]:
        leaves = iter(leaf for leaf in tree_leaves(other_batch) if isinstance(leaf, Tensor))

        def make_input(x: Tensor) -> Tensor:
            x, other = x.clone(), next(leaves)
            if replaced_index is not None:
                x[replaced_index] = 2 * other[replaced_index] + 1
            return x

        output = module(*tree_map_only(Tensor, make_input, batch))
        return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]

    torch_state, other_states = torch.get_rng_state(), get_generator_states()
    expected = run_module()
    draws_numbers = not torch.get_rng_state().equal(torch_state) or get_generator_states() != other_states
    if draws_numbers or not all(map(_is_close, run_module(), expected)):
        raise UserError(
            f"{label} is random in evaluation mode, or changes with every call, so its scores cannot be "
            "repeated. Draw random numbers and update state only `if self.training`."
        )
    for kept_index in (0, 1):
        outputs = zip(run_module(1 - kept_index), expected, strict=True)
        if not all(_is_close(actual[kept_index], reference[kept_index]) for actual, reference in outputs):
            raise UserError(
                f"{label} mixes the samples of a batch in evaluation mode, so an image's detections would "
                "depend on the other images. Check its reductions and reshapes over dimension 0."
            )


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    actual, expected = (x.float().nan_to_num(0, 0, 0) for x in (actual, expected))
    return bool((actual - expected).abs().max() <= TOLERANCE * expected.abs().max())
