"""Assigners, which match a head's predictions to the ground-truth boxes.

An assigner is a module with `forward(predictions, targets, small_box_side) -> Matches`, which runs without
gradient. One that cannot serve every head lists the types that it supports in `prediction_types`.

Shapes: B images, A predictions per image, M target rows (padding included) and N match slots.
"""
