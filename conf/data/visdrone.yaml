defaults: [_base, _self_]

kind: visdrone
root: ${oc.select:roots.visdrone,null}
# The name of the label directories, if the dataset has several versions of its labels.
label_folder: null
