defaults: [_base, _self_]

kind: aitod
root: ${oc.select:roots.aitod,null}
# One JSON file, or a pattern such as aitodv2_*.json, to read instead of all those under root.
annotations: null
