# DIoU, with a penalty on the centres' distance (Zheng, 2020).
defaults: [_iou, _self_]

_target_: rsablate.losses.DIoULoss
