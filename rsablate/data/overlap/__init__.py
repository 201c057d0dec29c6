"""Find images that overlap spatially, under translation, rotation, mirroring or scaling."""
