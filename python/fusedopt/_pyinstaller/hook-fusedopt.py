"""Bundles the installed backends, which no import statement names, and the files about them."""

from PyInstaller.utils.hooks import collect_data_files

from fusedopt._loader.backends import find_backends

hiddenimports = [backend.module for backend in find_backends() if not backend.defect]
datas = [
    file
    for package in {"fusedopt", *(module.partition(".")[0] for module in hiddenimports)}
    for file in collect_data_files(package, includes=["**/*.json"])
]
