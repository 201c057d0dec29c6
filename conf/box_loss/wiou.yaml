# Wise-IoU, with a gain that depends on each pair's outlier degree (Tong, 2023).
defaults: [_iou, _self_]

_target_: rsablate.losses.WIoULoss
version: 3
momentum: 0.01  # of the running mean of the IoU loss
gamma: 0.5  # version 2
alpha: 1.9  # version 3
delta: 3.0  # version 3
