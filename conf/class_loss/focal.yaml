# Focal loss, which reduces the weight of easy examples (Lin, 2017).
_target_: rsablate.losses.FocalLoss
alpha: 0.25  # weight of the positives; the negatives have 1 - alpha
gamma: 1.5  # exponent of the probability of an error; 2 in the paper
gain: 4.0  # multiplies the loss, to keep its balance with the box term; 1 is the published formula
