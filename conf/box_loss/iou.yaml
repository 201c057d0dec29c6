# IoU loss (Yu, 2016).
defaults: [_iou, _self_]

_target_: rsablate.losses.IoULoss
