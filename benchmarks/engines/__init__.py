"""Step factories for `benchmarks.worker`, one module an engine. Every step copies in and out."""
