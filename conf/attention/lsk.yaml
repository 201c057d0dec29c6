# LSK, large selective kernels (Li et al., 2023).
_target_: rsablate.models.attention.LargeSelectiveKernel
