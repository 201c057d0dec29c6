"""The default of the attention slot."""

from torch import nn


class NoAttention(nn.Identity):
    """Return the input unchanged."""

    revision = 1
