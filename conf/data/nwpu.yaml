defaults: [_base, _self_]

kind: nwpu
root: ${oc.select:roots.nwpu,null}
# Download the release into the cache directory if root is null.
download: false
