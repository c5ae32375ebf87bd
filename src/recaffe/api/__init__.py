"""The API for new programs. Its public names are those of `recaffe` itself."""
