# PAN: the base model's own neck (Liu et al., 2018).
_target_: rsablate.models.necks.PathAggregation
