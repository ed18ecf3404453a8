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
  wheels:
    uses: ./.github/workflows/wheels.yml
    with:
      tag: ${{ github.ref_name }}

  release:
    needs: wheels
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: wheels-*
          merge-multiple: true
      # gh keeps the release a draft until its last asset has arrived.
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes ./*.whl
        env:
          GH_REPO: ${{ github.repository }}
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
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # The index links to the assets of every release, so that old versions stay installable.
      - run: gh api --paginate --slurp "repos/$GITHUB_REPOSITORY/releases" >releases.json
        env:
          GH_TOKEN: ${{ github.token }}
      - run: ci/factory index --releases releases.json
      - uses: actions/upload-pages-artifact@v4
        with:
          name: site-${{ github.run_attempt }}
          path: site
      - id: deploy
        uses: actions/deploy-pages@v4
        with:
          artifact_name: site-${{ github.run_attempt }}

  pypi:
    needs: release
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      id-token: write # twine trades it for a PyPI token: trusted publishing
    environment: pypi
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # A resumed upload must send the released bytes, even after the artifacts have expired.
      - run: gh release download "$GITHUB_REF_NAME" --pattern "*.whl" --dir wheelhouse
        env:
          GH_TOKEN: ${{ github.token }}
      - run: ci/factory upload
