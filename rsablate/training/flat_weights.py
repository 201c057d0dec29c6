"""A detector's weights as views of one vector, so that updating or averaging them is a few operations."""

from itertools import accumulate, groupby

import torch
from torch import Tensor

from rsablate.models.detector import Detector
from rsablate.training.parameter_groups import Role, group_parameters

# Vectorised kernels need each tensor to start on a 64-byte boundary.
ALIGNMENT = 16


class FlatWeights:
    """Rebinds the parameters and running statistics of `detector`, which must already be on its device."""

    def __init__(self, detector: Detector) -> None:
        groups = group_parameters(detector, detector.head.get_output_layers())
        self.parameters = sorted(
            groups, key=lambda parameter: (groups[parameter].role, _get_matrix_shape(parameter))
        )
        self._roles = [groups[parameter].role for parameter in self.parameters]
        self._learning_rate_factors = [
            groups[parameter].learning_rate_factor for parameter in self.parameters
        ]
        # Constants such as anchors are averaged too, which leaves them exactly as they are.
        tensors = [*self.parameters, *(buffer for buffer in detector.buffers() if buffer.is_floating_point())]
        names = {tensor: name for name, tensor in (*detector.named_parameters(), *detector.named_buffers())}
        self.names = [names[tensor] for tensor in tensors]
        self._offsets = [0, *accumulate(-(-tensor.numel() // ALIGNMENT) * ALIGNMENT for tensor in tensors)]

        self.values = torch.zeros(self._offsets[-1], device=tensors[0].device)
        self.trainable = self.values[: self._offsets[len(self.parameters)]]
        with torch.no_grad():
            for tensor, view in zip(tensors, self._make_views(self.values, tensors), strict=True):
                tensor.data = view.copy_(tensor)

    def split_by_parameter(self, vector: Tensor) -> list[Tensor]:
        """Split a vector like `trainable` into one tensor for each parameter."""
        return self._make_views(vector, list(self.parameters))

    def make_learning_rate_factors(self) -> Tensor | None:
        """Return a vector like `trainable` of each element's learning-rate factor; None if all are 1."""
        if all(factor == 1 for factor in self._learning_rate_factors):
            return None
        factors = torch.ones_like(self.trainable)
        for view, factor in zip(self.split_by_parameter(factors), self._learning_rate_factors, strict=True):
            view.fill_(factor)
        return factors

    def get_role_offset(self, role: Role) -> int:
        return self._offsets[sum(other < role for other in self._roles)]

    def get_matrix_stacks(self, vector: Tensor) -> list[Tensor]:
        """Views (count, rows, columns) of a vector like `trainable`, one for each shape of matrix."""
        matrices = range(self._roles.count(Role.MATRIX))
        stacks = []
        for (rows, columns), group in groupby(
            matrices, lambda index: _get_matrix_shape(self.parameters[index])
        ):
            members = list(group)
            block = vector[self._offsets[members[0]] : self._offsets[members[-1] + 1]].view(len(members), -1)
            stacks.append(block[:, : rows * columns].unflatten(1, (rows, columns)))
        return stacks

    def _make_views(self, vector: Tensor, tensors: list[Tensor]) -> list[Tensor]:
        # `empty_like` keeps channels-last strides, and makes those of an expanded buffer dense.
        return [
            vector.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride(), start)
            for tensor, start in zip(tensors, self._offsets, strict=False)
        ]


def _get_matrix_shape(parameter: Tensor) -> tuple[int, int]:
    return (len(parameter), parameter[0].numel()) if parameter.ndim > 1 else (1, parameter.numel())
