# Quality focal loss, a focal loss for soft targets (Li, 2020).
_target_: rsablate.losses.QualityFocalLoss
beta: 2.0  # exponent of the distance between a score and its target
gain: 4.0  # multiplies the loss, to keep its balance with the box term; 1 is the published formula
