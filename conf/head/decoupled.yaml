# YOLOv8's anchor-free head, a box branch and a class branch per level (Jocher et al., 2023).
_target_: rsablate.models.heads.AnchorFreeHead
