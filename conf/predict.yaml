run: null         # the directory of a finished run
source: null      # an image, a large scene or a directory
out: null         # null is predictions/<the run's id>
pictures: true
confidence: null  # null is the confidence at which the run's precision and recall were measured
window: auto      # auto, whole, or a side in the source's pixels
overlap: null     # the minimum fraction by which windows overlap; null is the run's data.tile_overlap
data:             # null is the run's
  bands: null
  value_range: null
batch_size: 4     # windows per forward pass
device: auto      # or cpu, cuda, cuda:1
threads: null     # CPU threads; null is torch's default
