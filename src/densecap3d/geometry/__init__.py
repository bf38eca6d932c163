"""The pose and the normals of a scan, from its points alone."""
