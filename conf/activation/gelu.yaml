# GELU (Hendrycks and Gimpel, 2016).
_target_: rsablate.models.activations.GELU
