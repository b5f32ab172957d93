name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  # The scripts install what they need from Debian 12 and conda-forge.
  debian:
    name: ${{ matrix.script }}
    runs-on: ubuntu-latest
    container: rust:1.95-bookworm
    strategy:
      fail-fast: false
      matrix:
        script: [.ci/run, .ci/windows]
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: . .ci/packages && packages python3-venv
      - run: ${{ matrix.script }}

  native:
    name: ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-22.04, windows-latest, macos-latest]
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: cargo test --locked
      - run: tools/release.sh native
      - run: tools/check_archive.sh target/archives/rushlight-*
      - uses: actions/upload-artifact@v4
        with:
          name: rushlight-${{ matrix.os }}
          path: target/archives/rushlight-*
