# The data keys of the score command. They precede the data group, so that an option's own values override them.
data:
  root: null          # without data=, the new location of the run's dataset
  annotations: null
