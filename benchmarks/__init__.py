"""Benchmarks of nmlr against its peers: `python -m benchmarks --help`."""
