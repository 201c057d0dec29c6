defaults: [_base, _self_]

kind: ssdd
root: ${oc.select:roots.ssdd,null}
# The labelling to read, such as RBox_SSDD. null: BBox_SSDD if root has several.
label_folder: null
