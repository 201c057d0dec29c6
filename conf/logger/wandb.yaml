# Weights & Biases, beside curve.csv. Needs pip install ".[wandb]" in the rsablate directory.
name: wandb
project: rsablate
entity: null  # a team; null is your default one
offline: false  # true only writes files, which `wandb sync` can upload later
images: false  # true also uploads sample images of your dataset, with boxes and heat maps
timeout: 20  # seconds to wait for the server before continuing without it
