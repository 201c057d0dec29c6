# SIoU, with angle, distance and shape costs (Gevorgyan, 2022).
defaults: [_iou, _self_]

_target_: rsablate.losses.SIoULoss
theta: 1.0  # exponent of the shape cost: 1 in Kuang et al., 4 in most other work
