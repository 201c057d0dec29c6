# Lightning callbacks, by name. null removes one.
validation:
  _target_: rsablate.training.callbacks.PeriodicValidation
  point_count: 10             # the most epochs at which the learning curve is scored on val
  max_time_fraction: 0.05     # points are skipped once they have cost this fraction of the training time
checkpoint:
  _target_: rsablate.training.callbacks.ResumeCheckpoint
  max_time_fraction: 0.04     # epochs are not saved once saving has cost this fraction of the training time
