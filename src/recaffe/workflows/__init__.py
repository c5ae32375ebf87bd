"""Whole jobs as functions: training, tuning, and making databases."""
