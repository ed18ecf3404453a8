"""Says what is installed, what can run here and what to fix: `python -m fusedopt.info`."""

import sys

# A source tree can be run by a Python that pip would have refused, and that cannot parse the rest.
if sys.version_info < (3, 9):  # noqa: UP036
    sys.exit(f"fusedopt needs Python 3.9 or later, and this is {sys.version.split()[0]}.")
