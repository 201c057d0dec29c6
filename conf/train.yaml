defaults:
  - _self_
  - backbone: model_default         # the backbone; model_default is the base model's own, in every group
  - stem: model_default             # the first layer, at stride 2
  - downsampler: model_default      # each later layer of stride 2
  - block: model_default            # the block of each backbone stage and neck node
  - bottleneck: model_default       # the unit that a block repeats
  - pyramid_pooling: model_default  # the module between the backbone and the neck
  - attention: none     # the attention module
  - neck: pan           # the neck
  - upsampler: nearest  # the neck's upsampling
  - head: model_default        # the detection head
  - activation: model_default  # the activation function of the convolutions
  - box_loss: ciou      # the box term of the loss
  - class_loss: model_default  # the class term of the loss
  - assigner: model_default    # the rule that matches predictions to ground truth in training
  - attention@second.attention: null      # a second attention module, at second.attention_stages
  - downsampler@second.downsampler: null  # a second downsampler, at second.downsampler_stages
  - block@second.block: null              # a second block, at second.block_stages
  - bottleneck@second.bottleneck: null    # a second bottleneck, at second.bottleneck_stages
  - upsampler@second.upsampler: null      # a second upsampler, at second.upsampler_stages
  - model: yolov8n      # the base detector
  - recipe: fast        # the optimiser, schedule and augmentation
  - data: demo          # the dataset's format
  - trainer: default    # arguments of Lightning's Trainer
  - callbacks: default  # Lightning callbacks
  - logger: csv         # where learning curves are logged
  - launcher: serial    # where runs execute
  - preset: none        # a paper's model and slots together
  - optional hydra/sweeper_defaults: ${hydra/sweeper}
  - override hydra/sweeper: study

seed: 0                 # of the initial weights, batch order and augmentation; never of the split
epochs: auto            # passes over the training images; auto is computed from their number
batch_size: 16          # images in each step
image_size: 640         # the long side in pixels, a multiple of 32 from 64 to 4096
levels: null            # the detection levels: [2,3,4,5] adds P2, [2,3,4] also drops P5; null is the model's own
attention_in_block: false  # true puts attention in each bottleneck of attention_stages, instead of after the stage
attention_stages: [5]   # the stages that attention follows: numbers, backbone, neck, head, or names from describe
downsampler_stages: null  # the stages whose downsampler is replaced; null is all
block_stages: null        # the stages whose block is replaced; null is all
bottleneck_stages: null   # the stages whose bottlenecks are replaced; null is all
upsampler_stages: null    # the stages whose upsampler is replaced; null is all
weights: null           # initial weights: a run directory or an Ultralytics .pt file
precision: auto         # or bf16, fp16, fp32; auto is bf16 where the device has it, fp16 on older GPUs, else fp32

second:  # where the second option of a slot is built
  attention_in_block: false  # as attention_in_block, for the second attention module
  attention_stages: null     # required with attention@second.attention
  downsampler_stages: null   # required with downsampler@second.downsampler
  block_stages: null         # required with block@second.block
  bottleneck_stages: null    # required with bottleneck@second.bottleneck
  upsampler_stages: null     # required with upsampler@second.upsampler

evaluation:
  protocol: auto        # or coco, voc07, voc12, visdrone, aitod; auto is the dataset's official one, else coco
  nms: hard             # or soft, for Soft-NMS
  nms_iou: ${model.nms_iou}  # the IoU threshold of NMS
  min_score: 0.001      # detections with a lower score are discarded
  max_detections: null  # for each image; null is computed from the densest image, and is at least 300
  confidence: auto      # the score threshold for P and R: auto, best_f1 or a number
  size_bins: [32, 96]   # the boundaries in pixels between small, medium and large objects

baseline: null          # the row that others are compared with: a label, an option or key=value; null is the first
runs_dir: runs          # the directory of stored runs
reports_dir: reports    # the directory of reports
device: auto            # or cpu, cuda, cuda:N; auto is the first CUDA device, else the CPU
threads: null           # CPU threads of one run; null divides the cores among concurrent runs
cuda_graphs: true       # false runs every step eagerly
roots:                  # data.root for each dataset, in a study that uses several
  nwpu: null
  rsod: null
  dior: null
  visdrone: null
  ssdd: null
  hrsid: null
  aitod: null
  hrsc: null

hydra:
  sweep:
    dir: ${reports_dir}/search-${now:%Y%m%d-%H%M%S}  # created only by sweepers other than the default
