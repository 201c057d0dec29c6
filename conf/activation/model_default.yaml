# The base model's own activation function.
