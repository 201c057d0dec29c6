# @package hydra
# Merged when hydra/sweeper=optuna is selected. A trial returns its mAP50 on the val split.
sweeper:
  direction: maximize
  n_jobs: 1  # trials run one at a time, so each can use the results of all earlier ones
