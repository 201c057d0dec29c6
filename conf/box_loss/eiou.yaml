# EIoU, DIoU with width and height penalties (Zhang, 2022).
defaults: [_iou, _self_]

_target_: rsablate.losses.EIoULoss
