"""The release, where any module can read it without importing the package's public names."""

__version__ = "0.2.0"
