"""Wiring, blobs and the plans that run them."""
