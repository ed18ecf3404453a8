# Builds, audits and steps wheels: the smoke set for a pull request, and all of them when
# release.yml calls it with a tag. The jobs come from matrix.yaml.
name: Wheels

on:
  pull_request:
  workflow_dispatch:
  workflow_call:
    inputs:
      tag:
        type: string
        required: true

permissions:
  contents: read

concurrency:
  group: wheels-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  FUSEDOPT_ENGINE: docker

jobs:
  plan:
    runs-on: ubuntu-24.04
    outputs:
      builds: ${{ steps.plan.outputs.builds }}
      steps: ${{ steps.plan.outputs.steps }}
      wheels: ${{ steps.plan.outputs.wheels }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - id: plan
        run: ci/factory jobs --tag "$TAG" >>"$GITHUB_OUTPUT"
        env:
          TAG: ${{ inputs.tag }}

  build:
    name: build ${{ matrix.name }}
    needs: plan
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.builds) }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: scripts/build-wheels --image pypa --only "$WHEELS"
        env:
          WHEELS: ${{ matrix.wheels }}
      - uses: actions/upload-artifact@v7
        with:
          name: wheels-${{ matrix.name }}
          path: wheelhouse/*.whl
          if-no-files-found: error
      - uses: actions/upload-artifact@v7
        if: failure()
        with:
          name: logs-build-${{ matrix.name }}-${{ github.run_attempt }}
          path: wheelhouse/logs

  step:
    name: step ${{ matrix.name }}
    needs: [plan, build]
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.steps) }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v7
        with:
          pattern: wheels-*
          merge-multiple: true
          path: wheelhouse
      - run: ci/factory step --only "$WHEELS" --torch-index "$TORCH_INDEX" --strict
        env:
          WHEELS: ${{ matrix.wheels }}
          TORCH_INDEX: ${{ vars.TORCH_INDEX }}
      - uses: actions/upload-artifact@v7
        if: failure()
        with:
          name: logs-step-${{ matrix.name }}-${{ github.run_attempt }}
          path: wheelhouse/logs

  audit:
    needs: [plan, build]
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v7
        with:
          pattern: wheels-*
          merge-multiple: true
          path: wheelhouse
      - run: ci/factory audit --only "$WHEELS"
        env:
          WHEELS: ${{ needs.plan.outputs.wheels }}
