"""The evaluator: detections, their metrics and the cost of a model."""
