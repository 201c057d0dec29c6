# Mish (Misra, 2019).
_target_: rsablate.models.activations.Mish
