# YOLO11's head, with depthwise separable class branches (Jocher and Qiu, 2024).
_target_: rsablate.models.heads.DepthwiseHead
