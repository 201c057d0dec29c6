# SiLU (Elfwing et al., 2018).
_target_: rsablate.models.activations.SiLU
