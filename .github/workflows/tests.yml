name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: macos-15 } # Apple silicon
          - { os: ubuntu-latest }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - if: runner.os == 'Linux'
        run: |
          sudo apt-get update && sudo apt-get install -y libopenblas0-pthread
          echo "LD_PRELOAD=$(find /usr/lib -name libopenblas.so.0 -print -quit)" >> "$GITHUB_ENV"
      - run: pip install -e '.[dev]'
      - run: ruff check . && ruff format --check . && mypy && lint-imports
      - run: pytest -n auto
        env:
          OPENBLAS_NUM_THREADS: "1"

  core:
    runs-on: macos-15
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15"
      - run: pip install '.[parquet,notebook]' hypothesis pytest
      - run: pytest tests/batching tests/corpus tests/layouts tests/test_utils.py
