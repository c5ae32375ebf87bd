"""Speed and memory of recaffe beside its peers. Run `python -m benchmarks --help`."""
