"""Says what is installed, what can run here and what to fix: `python -m fusedopt.info`."""
