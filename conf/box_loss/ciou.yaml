# CIoU, DIoU with an aspect-ratio penalty (Zheng, 2020).
defaults: [_iou, _self_]

_target_: rsablate.losses.CIoULoss
