"""The files that describe a data set: lists, annotations and IDX."""
