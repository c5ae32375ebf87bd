"""Layers that read batches from files or memory, and the one that writes them."""

from recaffe.layers.data import hdf5, images, memory, windows

__all__ = ["hdf5", "images", "memory", "windows"]
