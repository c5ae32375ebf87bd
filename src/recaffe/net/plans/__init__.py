"""Cutting passes into segments, compiling them, and running and caching the plans."""
