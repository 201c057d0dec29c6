# Validates every row, trains the runs that are not stored, seed by seed, and writes the table.
_target_: rsablate.studies.sweeper.StudySweeper
params: null  # overrides that apply before the command line's, such as {attention: "none,se"}
