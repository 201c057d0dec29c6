# ReLU (Nair and Hinton, 2010).
_target_: rsablate.models.activations.ReLU
