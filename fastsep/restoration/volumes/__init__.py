"""Denoising volumes, time-lapses and spectral bands with a denoiser of planes."""
