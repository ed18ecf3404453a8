# shellcheck shell=bash
# Set-up shared by scripts/demo and scripts/test. Source it from the root of the repository.
#
#   PYTHON         the interpreter to start from (default: python3)
#   FUSEDOPT_VENV  where the virtual environment goes (default: .venv)

# Makes the virtual environment if need be, activates it, and sees that it has a torch:
# the one that $PYTHON already imports, or else a known release.
enter_environment() {
    local python venv=${FUSEDOPT_VENV:-$PWD/.venv}
    python=$("${PYTHON:-python3}" -c '
import sys
if sys.version_info < (3, 9):
    sys.exit("fusedopt needs Python 3.9 or later; set PYTHON to one")
print(sys.executable)') || return

    if [[ ! -f $venv/bin/activate ]]; then
        echo "Making a virtual environment in $venv" >&2
        "$python" -m venv "$venv" || return
    fi
    # shellcheck disable=SC1091
    source "$venv/bin/activate"

    _has_modules python torch && return
    if _has_modules "$python" torch; then
        echo "Using the torch of $python" >&2
        _borrow_packages "$python"
    else
        echo "Installing torch" >&2
        python -m pip install torch==2.13.0 numpy
    fi
}

# Builds the checkout and installs it. Arguments go to pip.
install_fusedopt() {
    echo "Building fusedopt" >&2
    # With the build tools at hand no index is needed, as on a cluster's compute nodes.
    if _has_modules python scikit_build_core pybind11; then
        set -- --no-build-isolation "$@"
    fi
    python -m pip install --no-deps --force-reinstall "$@" .
}

_has_modules() {
    "$1" -c '
import importlib.util, sys
sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))' "${@:2}"
}

# --system-site-packages would miss a torch that is itself in a virtual environment.
_borrow_packages() {
    local site_packages
    site_packages=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    "$1" -c '
import importlib.util, pathlib, sys
print(pathlib.Path(importlib.util.find_spec("torch").origin).parents[1])
print(*(path for path in sys.path if path.endswith("-packages")), sep="\n")
' >"$site_packages/borrowed.pth"
}
