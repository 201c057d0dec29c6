# @package _global_
# One Ray task for each run. RAY_ADDRESS or hydra.launcher.ray.init.address names the cluster.
defaults:
  - override /hydra/launcher: ray

launcher:
  name: ray
  gpus: 1   # for each run: 1, a fraction to share a GPU, or 0 to train on CPUs
  cpus: 4   # for each run

hydra:
  launcher:
    ray:
      init:
        address: auto   # a cluster that is running already
        logging_level: error
      remote:
        max_calls: 1     # a new process for each run, which frees its GPU memory
        max_retries: 0   # the sweep decides which runs are retried
