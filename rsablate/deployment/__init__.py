"""Deployment of a stored run: predictions on new imagery, and ONNX export."""
