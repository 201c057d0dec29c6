# SPP, parallel max pools (He et al., 2015).
_target_: rsablate.models.pooling.SPP
kernels: [5, 9, 13]  # the window size of each pool
