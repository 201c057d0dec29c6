# @package _global_
# One Slurm job for each run, through submitit. Its other keys are under hydra.launcher, such as `partition`.
defaults:
  - override /hydra/launcher: submitit_slurm

launcher:
  name: slurm
  gpus: 1   # for each run: 1, or 0 to train on CPUs
  cpus: 4   # for each run

hydra:
  launcher:
    timeout_min: 240       # the time limit of each job, in minutes
    max_num_timeout: 100   # how often a job that reaches its time limit is requeued
