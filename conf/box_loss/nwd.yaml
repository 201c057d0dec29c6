# NWD, the normalised Wasserstein distance, for tiny objects (Wang, 2021).
_target_: rsablate.losses.NWDLoss
constant: 12.8  # pixels; the authors' value for AI-TOD, about its mean object size
