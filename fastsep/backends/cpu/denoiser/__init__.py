"""The stages of the unrolled denoiser, its Wiener step and the noise statistics."""
