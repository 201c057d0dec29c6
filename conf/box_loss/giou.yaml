# GIoU, with a penalty on the enclosing box's empty area (Rezatofighi, 2019).
defaults: [_iou, _self_]

_target_: rsablate.losses.GIoULoss
