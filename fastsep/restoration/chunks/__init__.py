"""Processing large arrays chunk by chunk, in memory or on Dask."""
