"""PyInstaller finds its hook for fusedopt here, through an entry point."""

from pathlib import Path


def hook_folders() -> list[str]:
    return [str(Path(__file__).parent)]
