# C2f, YOLOv8's block (Jocher et al., 2023).
_target_: rsablate.models.blocks.C2f
