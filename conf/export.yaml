run: null         # the directory of a finished run
out: null         # an .onnx file or a directory; null is model.onnx in the run directory
image_size: null  # null is the run's
