# Varifocal loss, which reduces the weight of easy negatives only (Zhang, 2021).
_target_: rsablate.losses.VarifocalLoss
alpha: 0.75  # weight of the negatives
gamma: 2.0  # exponent of a negative's score
