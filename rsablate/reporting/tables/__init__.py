"""The tables of a report, independent of file format."""
