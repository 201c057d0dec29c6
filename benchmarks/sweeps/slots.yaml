# The settings under which `python -m benchmarks.steps --slots all` times every option in conf/.
title: Slot options
settings: {data: demo, image_size: 320, batch_size: 4, attention_stages: [3, 4, 5]}
