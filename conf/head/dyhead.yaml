# DyHead, attention over space, levels and channels (Dai et al., 2021).
_target_: rsablate.models.heads.DynamicHead
depth: 2  # the number of blocks
