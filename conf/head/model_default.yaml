# The base model's own head.
