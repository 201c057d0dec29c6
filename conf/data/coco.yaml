defaults: [_base, _self_]

kind: coco
# One JSON file, or a pattern such as v2_*.json, to read instead of all those under root.
annotations: null
