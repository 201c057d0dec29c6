# Ghost, two Ghost convolutions and a shortcut (Han et al., 2020).
_target_: rsablate.models.bottlenecks.GhostBottleneck
