""" "BiFormer: Vision Transformer with Bi-Level Routing Attention" (Zhu et al., 2023)."""

from torch import Tensor, nn
from torch.nn import functional as F

from rsablate.models.attention.layers import make_depthwise_conv
from rsablate.models.key_checks import check_positive_integers, resolve_group_count


class BiLevelRoutingAttention(nn.Module):
    """Each pixel attends to the pixels of the regions whose mean keys best match its region's mean query.

    It has no residual connection. Its backward pass is not deterministic on CUDA.

    Args:
        regions: the map is zero-padded and divided into this many regions along each side.
        routes: the number of regions that each region attends to.
        heads: the head count is the largest divisor of `channels` up to this.
    """

    revision = 1

    def __init__(self, channels: int, regions: int = 7, routes: int = 4, heads: int = 8) -> None:
        super().__init__()
        check_positive_integers(regions=regions, routes=routes)
        if routes > regions**2:
            raise ValueError(f"routes={routes} must be at most regions² = {regions**2}")
        self.regions, self.routes = regions, routes
        self.heads, self.scale = resolve_group_count(channels, "heads", heads), channels**-0.5
        self.query, self.key, self.value, self.output = (nn.Conv2d(channels, channels, 1) for _ in range(4))
        self.local = make_depthwise_conv(channels, 3, 3)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        padded = F.pad(x, (0, -width % self.regions, 0, -height % self.regions))
        value_map = self.value(padded)
        query, key, value = map(self._split_regions, (self.query(padded), self.key(padded), value_map))
        affinity = (query.detach().mean(2) * self.scale) @ key.detach().mean(2).mT
        indices = (
            affinity.topk(self.routes).indices.flatten(1)[..., None, None].expand(-1, -1, *key.shape[2:])
        )
        routed = (y.gather(1, indices).unflatten(1, (-1, self.routes)).flatten(2, 3) for y in (key, value))
        # One attention problem per image and region: (B·regions², heads, pixels, channels / heads).
        query, key, value = (
            y.flatten(0, 1).unflatten(2, (self.heads, -1)).transpose(1, 2) for y in (query, *routed)
        )
        attended = F.scaled_dot_product_attention(query, key, value, scale=self.scale).transpose(1, 2)
        region_size = padded.shape[2] // self.regions, padded.shape[3] // self.regions
        grid = attended.reshape(-1, self.regions, self.regions, *region_size, x.shape[1]).transpose(2, 3)
        merged = grid.flatten(3, 4).flatten(1, 2).movedim(3, 1) + self.local(value_map)
        return self.output(merged[:, :, :height, :width])

    def _split_regions(self, x: Tensor) -> Tensor:
        """Map (B, C, H, W) to (B, regions², pixels of a region, C)."""
        grid = x.movedim(1, 3).unflatten(2, (self.regions, -1)).unflatten(1, (self.regions, -1))
        return grid.transpose(2, 3).flatten(3, 4).flatten(1, 2)
