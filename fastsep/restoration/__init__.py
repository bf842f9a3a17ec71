"""Denoising and inpainting."""
