# ELAN, YOLOv7's backbone block, which has no bottlenecks (Wang et al., 2022).
_target_: rsablate.models.blocks.ELANBlock
