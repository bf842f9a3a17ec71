"""The FFT, the DCT and the Tikhonov low-pass filter."""
