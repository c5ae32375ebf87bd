"""Scoring a classifier on labelled images."""
