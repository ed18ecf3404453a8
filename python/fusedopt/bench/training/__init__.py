"""Measures whole training steps: `python -m fusedopt.bench.training --help`."""
