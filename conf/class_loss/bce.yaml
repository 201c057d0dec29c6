# BCE, the binary cross-entropy that every base model uses.
_target_: rsablate.losses.BCELoss
