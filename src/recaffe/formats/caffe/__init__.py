"""Caffe's definitions, weights and solver states. Old versions are upgraded at the door."""
