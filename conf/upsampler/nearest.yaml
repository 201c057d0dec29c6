# Nearest-neighbour interpolation.
_target_: rsablate.models.upsamplers.Nearest
