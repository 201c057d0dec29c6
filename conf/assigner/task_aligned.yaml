# Task-aligned assigner, by predicted score and CIoU, as in YOLOv8 (Feng, 2021).
_target_: rsablate.losses.TaskAlignedAssigner
top_k: 10  # predictions that each box selects
alpha: 0.5  # exponent of the score
beta: 6.0  # exponent of the CIoU
