# SPPF, YOLOv5's chained 5×5 max pools (Jocher, 2021).
_target_: rsablate.models.pooling.SPPF
