"""Blobs, and the two homes of their values."""
