"""Training the unrolled denoiser."""
