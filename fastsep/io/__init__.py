"""Files: images, `.npz` archives and atomic writes."""
