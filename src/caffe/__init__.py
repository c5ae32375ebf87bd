"""pycaffe's names."""
