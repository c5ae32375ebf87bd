"""The op graph: what layers are written in and what back ends run."""
