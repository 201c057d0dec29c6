runs_dir: runs        # directory of the stored runs
reports_dir: reports  # output directory
sweep: null           # name of a study file or of a report directory; null rebuilds every study
baseline: null        # a row's label, an option or key=value; null keeps each study's baseline
metric: map50         # metric of the verdicts: map50, map, precision or recall
figures: true         # false writes only the tables
