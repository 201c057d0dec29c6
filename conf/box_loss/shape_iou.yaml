# Shape-IoU, with costs weighted by the target's shape (Zhang, 2023).
defaults: [_iou, _self_]

_target_: rsablate.losses.ShapeIoULoss
scale: 0.0  # exponent of the target's sides in the weights of the two axes; 0 weights them equally
