# PAN with a learned weight on each input of a concatenation (Tan et al., 2020).
_target_: rsablate.models.necks.WeightedPAN
