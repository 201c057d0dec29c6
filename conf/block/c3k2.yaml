# C3k2, YOLO11's block (Jocher and Qiu, 2024).
_target_: rsablate.models.blocks.C3k2
nested: false   # true makes each unit a C3 block of two bottlenecks
expansion: 0.5  # the width of the units, as a fraction of the output channels
