"""From a definition to layers joined by blobs, and from those to the op graph."""
