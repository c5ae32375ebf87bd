"""Layers that read batches from files or memory, and the one that writes them."""

from recaffe.layers.data import dense, hdf5, images, memory, video, window_data

__all__ = ["dense", "hdf5", "images", "memory", "video", "window_data"]
