"""Reading training images, in memory or as a stream."""
