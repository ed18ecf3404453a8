# Copies the latest release to PyPI. PyPI creates only a few projects a day, so a release with new
# names takes many runs. One that finds nothing to do ends in a minute.
name: PyPI

on:
  workflow_run:
    workflows: [Release]
    types: [completed]
  schedule:
    - cron: "23 */6 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: pypi

jobs:
  upload:
    runs-on: ubuntu-24.04
    environment: pypi
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: ci/factory upload --released
        env:
          GH_TOKEN: ${{ github.token }}
          TWINE_PASSWORD: ${{ secrets.PYPI_TOKEN }}
