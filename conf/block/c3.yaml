# C3, YOLOv5's block (Jocher, 2020).
_target_: rsablate.models.blocks.C3
