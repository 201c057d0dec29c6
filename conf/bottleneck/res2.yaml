# Res2Net, hierarchical convolutions of channel groups (Gao et al., 2019).
_target_: rsablate.models.bottlenecks.Res2Bottleneck
groups: 4       # the number of channel groups, the paper's scale
base_width: 26  # the channels of a group for every 64 channels of the bottleneck
