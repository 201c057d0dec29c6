# MPDIoU, with a penalty on the corners' distances (Ma, 2023).
defaults: [_iou, _self_]

_target_: rsablate.losses.MPDIoULoss
image_size: ${image_size}
