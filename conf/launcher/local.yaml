# @package _global_
# Several runs at once on this machine.
defaults:
  - override /hydra/launcher: joblib

launcher:
  name: local
  runs_per_device: null   # on each GPU, or on the CPU if there is none; null is computed from memory and cores

hydra:
  launcher:
    batch_size: "1"   # jobs that joblib sends to a worker at once
