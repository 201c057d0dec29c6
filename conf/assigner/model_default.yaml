# The base model's own assigner.
