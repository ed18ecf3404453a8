"""Derives the project that cibuildwheel builds for one wheel.

A project's name cannot be dynamic, so each wheel gets a pyproject.toml of its own over the one
CMakeLists.txt.
"""

from typing import Any

import tomli_w

from ci.host import toolchains
from ci.matrix import PROJECT, Distribution, Target
from ci.wheel.sources import BASE, PAIR, Sources

CCACHE = "/opt/fusedopt/ccache"
KERNELS = "/opt/fusedopt/kernels"
TORCH = "/opt/fusedopt/torch"

# The zip format's earliest date. With a constant, a wheel depends on its sources alone.
SOURCE_DATE_EPOCH = "315532800"


def requirements(sources: Sources, distribution: Distribution) -> list[str]:
    if distribution.torch is None:
        return list(sources.pyproject["project"]["dependencies"])
    return [f"{PROJECT}=={sources.version}", f"torch=={distribution.torch.minor}.*"]


def generate(sources: Sources, target: Target) -> Sources:
    distribution = target.distribution
    original = sources.pyproject
    metadata, build = original["project"], original["tool"]["scikit-build"]
    defines = toolchains.cmake_defines(distribution.processor)
    defines |= {"FUSEDOPT_KERNELS": KERNELS, "FUSEDOPT_PACKAGE": distribution.package}

    if torch := distribution.torch:
        summary = f"{PROJECT}'s kernels for torch {torch.minor} and CUDA {torch.cuda}"
        for key in ("optional-dependencies", "scripts", "entry-points"):
            metadata.pop(key, None)
        metadata |= {
            "name": distribution.name,
            "description": summary,
            "readme": {
                "content-type": "text/markdown",
                "text": f"{summary}. `import {PROJECT}` finds and uses them.\n",
            },
            "dependencies": requirements(sources, distribution),
        }
        build["wheel"]["packages"] = []
        defines |= {
            "FUSEDOPT_TORCH": TORCH,
            "FUSEDOPT_TORCH_CXX11_ABI": str(int(torch.cxx11_abi)),
            "FUSEDOPT_TORCH_CXX_STANDARD": torch.cxx or "",
        }

    # This drops the settings that a source build reads from the environment.
    build["cmake"]["define"] = defines
    build["build-dir"] = "/tmp/build"  # a random one would defeat ccache
    pyproject = {
        "build-system": original["build-system"],
        "project": metadata,
        "tool": {"scikit-build": build, "cibuildwheel": _cibuildwheel_options(target)},
    }
    files = sources.under(PAIR if distribution.torch else BASE).files
    return Sources({**files, "pyproject.toml": tomli_w.dumps(pyproject).encode()})


def _cibuildwheel_options(target: Target) -> dict[str, Any]:
    processor = target.distribution.processor
    # The container is always x86-64. These make its Python name the files after the target.
    naming = {
        "_PYTHON_HOST_PLATFORM": f"linux-{processor.name}",
        "SETUPTOOLS_EXT_SUFFIX": target.extension_suffix,
    }
    # auditwheel knows other processors' policies, but takes none of them by name.
    platform = target.distribution.platform if processor.is_native else "auto"
    return {
        "build-frontend": {"name": "build", "args": ["--no-isolation"]},
        "environment": {
            **naming,
            # Only one file of the binding includes torch, so pairs share the others' objects.
            "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
            "CCACHE_DIR": CCACHE,
            "CCACHE_COMPILERCHECK": "%compiler% --version",
            "CCACHE_UMASK": "000",  # Docker writes as root, and the user must be able to delete
            "PATH": f"{toolchains.TOOLS}/bin:$PATH",
            "PYTHONPATH": toolchains.PYTHON_TOOLS,
            "SOURCE_DATE_EPOCH": SOURCE_DATE_EPOCH,
        },
        # torch has loaded its own libraries by the time that a backend is imported.
        "repair-wheel-command": (
            f"python -m auditwheel repair --plat {platform} --only-plat "
            "--exclude 'libtorch*.so' --exclude 'libc10*.so' --wheel-dir {dest_dir} {wheel}"
        ),
    }
