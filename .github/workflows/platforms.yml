# The wheel on Windows, macOS and Arm. This workflow has never run: the project has no such
# machines. docs/limits.md says what has run under emulation instead.
name: Platforms

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: windows-2025, python: "3.12" }
          - { os: windows-11-arm, python: "3.14" }
          - { os: macos-15, python: "3.13" }
          - { os: macos-15-intel, python: "3.12" }
          - { os: ubuntu-24.04-arm, python: "3.10" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install, with no compiler
        run: "python -m pip install --only-binary=:all: . pytest"
      - run: recaffe self_check
      - run: recaffe demo
      - run: python -m pytest --device cpu @tests/portable.txt
