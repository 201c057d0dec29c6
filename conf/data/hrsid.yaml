defaults: [_base, _self_]

kind: hrsid
root: ${oc.select:roots.hrsid,null}
# One JSON file, or a pattern such as *2017.json, to read instead of all those under root.
annotations: null
