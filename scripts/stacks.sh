# What scripts/test-old-stacks and scripts/test-oldest-stacks share. They source it in the root.
# shellcheck shell=bash

stacks=$(realpath --canonicalize-missing "${FUSEDOPT_STACKS:-build/stacks}")

find_python() {
    local candidate
    for candidate in "python$1" "$(PYENV_VERSION=$1 pyenv which python 2>/dev/null)"; do
        "$candidate" -c 'import ensurepip, sys; print(sys.executable)' 2>/dev/null && return
    done
    if ! command -v micromamba >/dev/null; then
        echo "There is no python$1 on the PATH or in pyenv, and no micromamba to install one" >&2
        return 1
    fi
    micromamba create --quiet --yes -p "$stacks/python$1" -c conda-forge "python=$1" >&2 || return
    echo "$stacks/python$1/bin/python"
}

# make_stack VENV PYTHON_VERSION REQUIREMENTS
make_stack() {
    local python tool
    if [[ ! -x $1/bin/pip ]]; then
        python=$(find_python "$2")
        "$python" -m venv "$1"
    fi
    # Built apart from torch, DeepSpeed's setup.py looks for no toolkit.
    "$1/bin/python" -m pip install --quiet --no-compile --use-pep517 -r "$3"
    mkdir -p "$1/tools"
    for tool in bash df env file hostname lscpu sh uname which; do
        if type -P "$tool" >/dev/null; then ln -sf "$(type -P "$tool")" "$1/tools"; fi
    done
}

# without_compiler VENV ARGUMENT... runs that environment's Python.
without_compiler() {
    env "PATH=$1/tools" "CUDA_HOME=$1/no-toolkit" "$1/bin/python" "${@:2}"
}
