"""Measuring what a net needs to run in int8."""
