# shellcheck shell=bash
# Set-up shared by scripts/demo, scripts/test and scripts/test-slow. Source it from the root of the repository.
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

# The factory, and so its tests, need a newer Python than the package does.
can_run_factory() {
    python -c 'import sys; sys.exit(sys.version_info < (3, 11, 4))'
}

install_test_requirements() {
    local lists=(test deepspeed frameworks)
    if can_run_factory; then lists+=(factory); fi
    printf -- '-r requirements/%s.txt\n' "${lists[@]}" | xargs python -m pip install --quiet
    # Only its LAMB is wanted. Its torchvision would replace torch.
    python -m pip install --quiet --no-deps timm
}

# Installs both backends, with warnings as errors. Only what has changed is compiled again.
install_fusedopt_for_tests() {
    local nvcc=${CUDACXX:-nvcc}
    if ! python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
        # No GPU will run these kernels, so one arch will do, and optimizing is most of nvcc's time.
        local -x FUSEDOPT_CUDA_ARCHS=${FUSEDOPT_CUDA_ARCHS:-90}
        if [[ $("$nvcc" --help 2>/dev/null) == *--Ofast-compile* ]]; then
            local -x NVCC_APPEND_FLAGS="${NVCC_APPEND_FLAGS-} --Ofast-compile=max"
        fi
    fi
    # With AUTO, an nvcc that does not work would leave the CUDA sources unchecked.
    local cuda=OFF
    if command -v "$nvcc" >/dev/null; then cuda=ON; fi
    local -x FUSEDOPT_CUDA=${FUSEDOPT_CUDA:-$cuda} FUSEDOPT_TORCH=ON

    # Ninja follows sources, headers and command lines. The rest of what decides a build is here,
    # and a change to it empties the folder.
    local folder=$VIRTUAL_ENV/build toolchain
    toolchain=$(
        pwd
        ${CXX:-c++} --version
        "$nvcc" --version 2>/dev/null || true
        env | grep -E '^(CXX|LDFLAGS|CUDA(CXX|FLAGS|HOSTCXX)|NVCC_|CMAKE_|SKBUILD_|CPATH|CPLUS_)' |
            sort || true
    )
    if [[ $toolchain != "$(cat "$folder/toolchain.txt" 2>/dev/null)" ]]; then
        rm -rf "$folder"
        mkdir "$folder"
        echo "$toolchain" >"$folder/toolchain.txt"
    fi
    install_fusedopt --config-settings=build-dir="$folder" \
        --config-settings=cmake.define.FUSEDOPT_WERROR=ON
}

# Runs the tests that match an expression of pytest's markers.
run_tests() {
    local pytest=(python -m pytest -q --numprocesses 2 --dist loadfile -m "$1")
    local -x OMP_NUM_THREADS=1 # torch's threads spin while they wait, and the cores are all taken.
    # The backends share their kernels, so the portable one takes the tests that bear on reading.
    FUSEDOPT_BACKEND=portable "${pytest[@]}" \
        tests/optimizers/{base,classes,engine,kernel/test_layouts.py}
    "${pytest[@]}"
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
