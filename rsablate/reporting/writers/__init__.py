"""Output of a report's tables to the console and to each file format."""
