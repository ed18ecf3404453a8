"""Times optimizer steps against the memory floor: `python -m fusedopt.bench --help`."""
