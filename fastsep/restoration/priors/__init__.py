"""Image priors: what `denoise` and `inpaint` assume of a clean image."""
