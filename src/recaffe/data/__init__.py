"""Sources of batches on the host: databases, image lists and HDF5."""
