defaults: [_base, _self_]

kind: rsod
root: ${oc.select:roots.rsod,null}
# The name of the label directories, if the dataset has several versions of its labels.
label_folder: null
