# Slide loss, which raises the weight of targets near the mean IoU (Yu, 2022).
_target_: rsablate.losses.SlideLoss
