defaults: [_base, _self_]

kind: dior
root: ${oc.select:roots.dior,null}
# The name of the label directories, if the dataset has several versions of its labels.
label_folder: null
