"""Kernel templates, each with the function that sets up a call to it."""
