# Leaky ReLU (Maas et al., 2013).
_target_: rsablate.models.activations.LeakyReLU
negative_slope: 0.1
