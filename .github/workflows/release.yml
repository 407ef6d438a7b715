# A tag such as v0.1.0 builds and smoke-tests the wheels, binaries and image, pushes the image to the repository's own
# registry, and drafts a release. Started by hand, it builds and tests them, and publishes nothing.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  version:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.read.outputs.version }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - id: read
        name: Check that the tag is the crate's version
        run: |
          version=$(python3 -c 'import tomllib; print(tomllib.load(open("Cargo.toml", "rb"))["package"]["version"])')
          if [ "$GITHUB_EVENT_NAME" = push ] && [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "::error::the tag is $GITHUB_REF_NAME, but Cargo.toml says $version"
            exit 1
          fi
          echo "version=$version" >>"$GITHUB_OUTPUT"

  # Each is built on its own architecture, so that it can be run there.
  binary:
    needs: version
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu}
          - {runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu}
          - {runner: macos-15-intel, target: x86_64-apple-darwin}
          - {runner: macos-15, target: aarch64-apple-darwin}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - uses: PyO3/maturin-action@v1
        with:
          rust-toolchain: "1.95"
          target: ${{ matrix.target }}
          # On Linux, it builds in a container with glibc 2.28.
          manylinux: ${{ runner.os == 'Linux' && '2_28' || 'auto' }}
          args: --release --out wheel
      - name: Install the wheel and run it
        run: |
          python -m venv installed
          installed/bin/pip install --no-index wheel/*.whl
          python tests/e2e/smoke.py installed/bin/sluicegate
      - name: Archive the wheel's binary
        env:
          NAME: sluicegate-${{ needs.version.outputs.version }}-${{ matrix.target }}
        run: |
          mkdir dist "$NAME"
          cp installed/bin/sluicegate LICENSE deploy/sluicegate.service "$NAME"
          tar -czf "dist/$NAME.tar.gz" "$NAME"
          cp wheel/*.whl dist
      - uses: actions/upload-artifact@v4
        with:
          name: binary-${{ matrix.target }}
          path: dist
          if-no-files-found: error

  image:
    needs: version
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, arch: amd64}
          - {runner: ubuntu-24.04-arm, arch: arm64}
    runs-on: ${{ matrix.runner }}
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: Build the image and run it
        run: |
          docker build -f deploy/Dockerfile -t "sluicegate:$ARCH" .
          python3 tests/e2e/smoke.py docker run --rm --read-only --cap-drop ALL --network host "sluicegate:$ARCH"
          docker save -o "$ARCH.tar" "sluicegate:$ARCH"
      - uses: actions/upload-artifact@v4
        with:
          name: image-${{ matrix.arch }}
          path: ${{ matrix.arch }}.tar
          if-no-files-found: error

  # Nothing is published until every build has passed.
  publish:
    if: github.event_name == 'push'
    needs: [version, binary, image]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
      VERSION: ${{ needs.version.outputs.version }}
    steps:
      - uses: actions/download-artifact@v4
        with: {pattern: binary-*, path: dist, merge-multiple: true}
      - uses: actions/download-artifact@v4
        with: {pattern: image-*, path: images, merge-multiple: true}
      - name: Push one image for both architectures
        run: |
          image=ghcr.io/${GH_REPO,,}:$VERSION
          docker login "${image%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          for arch in amd64 arm64; do
            docker load -i "images/$arch.tar"
            docker tag "sluicegate:$arch" "$image-$arch"
            docker push "$image-$arch"
          done
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
      - name: Draft the release, with checksums
        working-directory: dist
        run: |
          sha256sum -- *.whl *.tar.gz >SHA256SUMS
          gh release create "v$VERSION" --draft --verify-tag --generate-notes ./*

  # Off until the repository is a trusted publisher of the project on PyPI, and sets this variable.
  pypi:
    if: vars.PUBLISH_TO_PYPI == 'true'
    needs: publish
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with: {pattern: binary-*, path: dist, merge-multiple: true}
      - run: rm dist/*.tar.gz
      - uses: pypa/gh-action-pypi-publish@release/v1
