"""The noise model: its estimation from an image, and the transforms that reduce it to white noise."""
