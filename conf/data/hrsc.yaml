defaults: [_base, _self_]

kind: hrsc
root: ${oc.select:roots.hrsc,null}
# The name of the label directories, if the dataset has several versions of its labels.
label_folder: null
