"""From each format's files to layers that are named, and compute, as OpenCV's."""
