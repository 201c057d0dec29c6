"""The plots and annotated images of a report."""
