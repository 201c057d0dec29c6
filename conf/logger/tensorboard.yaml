# TensorBoard, beside curve.csv. Needs pip install tensorboard; view with `tensorboard --logdir runs`.
_target_: lightning.pytorch.loggers.TensorBoardLogger
name: tensorboard             # the subdirectory of the run's directory
version: ""                   # a resumed run continues its curves
default_hp_metric: false
