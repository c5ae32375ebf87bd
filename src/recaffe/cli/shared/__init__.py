"""Flags that several commands take, and what they mean."""
