"""scripts/install: the ordinary source build, with a toolchain from conda-forge and no container.

Unlike the factory, this runs in the user's own Python, from 3.9 on. So do the modules of `ci` that
it imports.
"""
