"""The working sets for signals with many channels or long filters."""
