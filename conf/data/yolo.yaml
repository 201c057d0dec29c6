defaults: [_base, _self_]

kind: yolo
# The dataset YAML file, if root contains several or none.
annotations: null
