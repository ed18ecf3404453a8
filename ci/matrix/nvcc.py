"""What each CUDA toolkit's nvcc accepts, so that a bad matrix fails before any download."""

from packaging.version import Version

OLDEST_TOOLKIT = "11.8"

# The archs that a toolkit added, and those that it dropped.
_ARCH_CHANGES: dict[str, tuple[set[int], set[int]]] = {
    "11.8": ({35, 37, 50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90}, set()),
    "12.0": (set(), {35, 37}),
    "12.8": ({100, 101, 120}, set()),
    "12.9": ({103, 121}, set()),
    "13.0": ({88, 110}, {50, 52, 53, 60, 61, 62, 70, 72, 101}),
}
_NEWEST_GCC = {"11.8": 11, "12.0": 12, "12.4": 13, "12.8": 14, "13.0": 15}
# Machine code runs on every driver of its toolkit's major version. These branches began each one.
_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}


def archs(cuda: str) -> set[int]:
    supported: set[int] = set()
    for version, (added, dropped) in _ARCH_CHANGES.items():
        if Version(version) <= Version(cuda):
            supported = (supported | added) - dropped
    return supported


def newest_gcc(cuda: str) -> int:
    return max(gcc for version, gcc in _NEWEST_GCC.items() if Version(version) <= Version(cuda))


def driver_branches(cuda: str) -> range:
    """The drivers of this toolkit's major version, by the number before their first dot."""
    major = Version(cuda).major
    first = max(branch for known, branch in _FIRST_DRIVER.items() if known <= major)
    return range(first, _FIRST_DRIVER.get(major + 1, 1000))
