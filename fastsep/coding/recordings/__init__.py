"""The defaults for recordings, which are signals whose filters are long enough to be waveforms."""
