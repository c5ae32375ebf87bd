"""The one way to load and run a model. Every front is a client of it."""
