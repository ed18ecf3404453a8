# Runs the test scripts side by side. The runners have no GPU, so the GPU tests are skipped, and no
# nvcc: scripts/test-wheels brings its own, and is what compiles the CUDA sources here.
name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    name: ${{ matrix.script }}
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        script: [test, test-slow, test-wheels]
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Make room for several torches
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - run: scripts/"$SCRIPT"
        env:
          SCRIPT: ${{ matrix.script }}
          FUSEDOPT_ENGINE: docker
          PIP_NO_CACHE_DIR: "1"
