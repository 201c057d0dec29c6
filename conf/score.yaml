# docs/scoring.md explains these keys in detail.
defaults:
  - _stored_data
  - data: null        # null is the run's dataset
  - _self_

run: null             # the directory of a finished run
report: null          # or a report directory: all of its runs, which are in runs_dir
split: auto           # auto (test if there is one, else val), train, val, test or all
classes: null         # null requires the same names on both sides; shared, or a list, scores a subset
rename: []            # the run's name for a class, then the dataset's: [airplane:aircraft]
training_root: null   # the location of a format-1 run's dataset, to find its training images among the scored ones
protocol: null        # null is the run's evaluation.protocol; auto is the scored dataset's; or coco, voc07, voc12, visdrone, aitod
image_size: null      # null is the run's
batch_size: null      # null is the run's

robustness: false
strengths:            # an empty list skips a corruption
  fog: [0.1, 0.3, 1]            # optical depth
  low_light: [2, 4, 6]          # stops of exposure lost
  rain: [0.05, 0.15, 0.3]       # fraction of the image under streaks
  occlusion: [0.2, 0.4, 0.6]    # fraction of each object's box that is hidden

runs_dir: runs
reports_dir: reports
device: auto
json: false
