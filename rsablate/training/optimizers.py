"""SGD, AdamW and Muon on flat vectors. Unlike torch's, they take every rate as a tensor."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from rsablate.training.flat_weights import FlatWeights
from rsablate.training.parameter_groups import Role
from rsablate.training.schedule import Rates

NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# Gives an orthogonal update about the size of Adam's, so that both share one learning rate.
ADAM_UPDATE_RMS = 0.2


class Optimizer(ABC):
    def __init__(self, weights: FlatWeights, weight_decay: float, matmul_dtype: torch.dtype) -> None:
        self.weights = weights
        self.weight_decay = weight_decay
        self.matmul_dtype = matmul_dtype
        self.decayed = slice(weights.get_role_offset(Role.SCALE))
        self.bias_offset = weights.get_role_offset(Role.BIAS)
        self.velocity = torch.zeros_like(weights.trainable)
        self.learning_rate_factors = weights.make_learning_rate_factors()

    def get_state(self) -> list[Tensor]:
        return [self.velocity]

    def step(self, gradient: Tensor, rates: Rates) -> None:
        """Update the weights, using `gradient` as scratch space."""
        self.compute_direction_in_place(gradient, rates)
        if self.learning_rate_factors is not None:
            gradient.mul_(self.learning_rate_factors)
        values, split = self.weights.trainable, self.bias_offset
        values[:split].addcmul_(gradient[:split], rates.lr, value=-1)
        values[split:].addcmul_(gradient[split:], rates.bias_lr, value=-1)

    def add_decay(self, vector: Tensor) -> None:
        vector[self.decayed].add_(self.weights.trainable[self.decayed], alpha=self.weight_decay)

    @abstractmethod
    def compute_direction_in_place(self, gradient: Tensor, rates: Rates) -> None: ...


class NesterovSgd(Optimizer):
    def compute_direction_in_place(self, gradient: Tensor, rates: Rates) -> None:
        self.add_decay(gradient)
        self.velocity.mul_(rates.momentum).add_(gradient)
        gradient.addcmul_(self.velocity, rates.momentum)


class AdamW(Optimizer):
    def __init__(self, weights: FlatWeights, weight_decay: float, matmul_dtype: torch.dtype) -> None:
        super().__init__(weights, weight_decay, matmul_dtype)
        self.adam_offset = self.get_adam_offset()
        self.exp_avg_sq = torch.zeros_like(self.velocity[self.adam_offset :])

    def get_adam_offset(self) -> int:
        return 0

    def get_state(self) -> list[Tensor]:
        return [self.velocity, self.exp_avg_sq]

    def compute_direction_in_place(self, gradient: Tensor, rates: Rates) -> None:
        self.velocity.lerp_(gradient, 1 - rates.momentum)
        self.precondition(gradient, rates)
        self.add_decay(gradient)

    def precondition(self, gradient: Tensor, rates: Rates) -> None:
        adam_gradient = gradient[self.adam_offset :]
        self.exp_avg_sq.lerp_(adam_gradient.square(), 1 - rates.beta2)
        denominator = (self.exp_avg_sq / rates.bias_correction2).sqrt_().add_(1e-8)
        torch.div(self.velocity[self.adam_offset :] / rates.bias_correction1, denominator, out=adam_gradient)


class Muon(AdamW):
    """Orthogonalised Nesterov momentum on the hidden matrices (Jordan et al., 2024), AdamW on the rest."""

    def get_adam_offset(self) -> int:
        return self.weights.get_role_offset(Role.OTHER_WEIGHT)

    def precondition(self, gradient: Tensor, rates: Rates) -> None:
        super().precondition(gradient, rates)
        gradient[: self.adam_offset].lerp_(self.velocity[: self.adam_offset], rates.momentum)
        for stack in self.weights.get_matrix_stacks(gradient):
            wide = stack if stack.shape[1] <= stack.shape[2] else stack.mT
            wide.copy_(orthogonalize(wide, self.matmul_dtype)).mul_(ADAM_UPDATE_RMS * wide.shape[2] ** 0.5)


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Push the singular values of (count, rows, columns >= rows) towards 1 by Newton-Schulz iteration."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = (matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)).to(dtype)
    if dtype == torch.float32 and x.shape[2] > 2 * x.shape[1]:
        return _orthogonalize_through_gram(x)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _orthogonalize_through_gram(x: Tensor) -> Tensor:
    """The same iteration on rows x rows matrices: much cheaper when `x` is wide, but unstable in 16 bits."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    gram, product = x @ x.mT, None
    for step in range(1, NEWTON_SCHULZ_STEPS + 1):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor if product is None else factor @ product
        if step < NEWTON_SCHULZ_STEPS:
            gram = factor @ gram @ factor
    assert product is not None
    return product @ x


OPTIMIZERS: dict[str, type[Optimizer]] = {"sgd": NesterovSgd, "adamw": AdamW, "muon": Muon}
