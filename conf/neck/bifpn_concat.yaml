# BiFPN's edges and weights on the base model's concatenations (Tan et al., 2020).
_target_: rsablate.models.necks.ConcatBiFPN
