# Publishes a tag, once every wheel of matrix.yaml has been built, audited and stepped.
# A job that fails here can be run again by itself. docs/releasing.md has the one-time set-up.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

concurrency: release

jobs:
  preflight:
    runs-on: ubuntu-24.04
    permissions:
      actions: read
      contents: read
      pages: read
    environment: pypi
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: ci/factory preflight
        env:
          GH_TOKEN: ${{ github.token }}
          TORCH_INDEX: ${{ vars.TORCH_INDEX }}
          TWINE_PASSWORD: ${{ secrets.PYPI_TOKEN }}

  # GitHub starts this job only if the environment admits the tag, which `index` needs at the end.
  pages-admit-the-tag:
    runs-on: ubuntu-24.04
    environment: github-pages
    steps:
      - run: "true"

  tests:
    needs: [preflight, pages-admit-the-tag]
    uses: ./.github/workflows/tests.yml

  wheels:
    needs: [preflight, pages-admit-the-tag]
    uses: ./.github/workflows/wheels.yml
    with:
      tag: ${{ github.ref_name }}

  release:
    needs: [tests, wheels]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v7
        with:
          pattern: wheels-*
          merge-multiple: true
          path: wheelhouse
      - run: ci/factory publish
        env:
          GH_TOKEN: ${{ github.token }}

  index:
    needs: release
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      id-token: write
      pages: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      # The index links to the assets of every release, so that old versions stay installable.
      # Each release comes with all of its assets, so a larger page could time out.
      - run: gh api --paginate --slurp "repos/$GITHUB_REPOSITORY/releases?per_page=2" >releases.json
        env:
          GH_TOKEN: ${{ github.token }}
      - run: ci/factory index --releases releases.json
      - uses: actions/upload-pages-artifact@v5
        with:
          name: site-${{ github.run_attempt }}
          path: site
      - id: deploy
        uses: actions/deploy-pages@v5
        with:
          artifact_name: site-${{ github.run_attempt }}
