"""Checking a device against the reference, on hardware that the project may never have seen."""
