# The base model's own pyramid pooling.
