"""Speed and accuracy benchmarks. See `python -m benchmarks --help`."""
