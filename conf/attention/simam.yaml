# SimAM, attention without parameters (Yang et al., 2021).
_target_: rsablate.models.attention.SimAM
regulariser: 1.0e-4  # the paper's λ, added to the variance
