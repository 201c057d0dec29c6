# Hardswish (Howard et al., 2019).
_target_: rsablate.models.activations.Hardswish
