# Builds and checks a wheel for each platform. A tag such as v0.2.0 also publishes them to PyPI,
# which must list this workflow and the environment `pypi` as a trusted publisher.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.runner }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: PyO3/maturin-action@v1
        with:
          args: --release --locked --out dist
          manylinux: "2_28"
          rust-toolchain: "1.100"
      - name: Quantize, verify and run the kernels from the wheel
        run: |
          python -m pip install dist/*.whl
          onnxforge quantize --int8 tests/fixtures/smollm2 -o small --verify
          python -c "import onnxforge; print(list(onnxforge.TextGenerator('small').stream_tokens([5, 9], max_new_tokens=4)))"
          if [ "$GITHUB_REF_TYPE" = tag ]; then
            test "$(onnxforge --version | tr -d '\r')" = "onnxforge ${GITHUB_REF_NAME#v}"
          fi
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.runner }}
          path: dist

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - uses: PyO3/maturin-action@v1
        with:
          command: sdist
          args: --out dist
          rust-toolchain: "1.100"
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist

  publish:
    if: github.event_name == 'push'
    needs: [wheel, sdist]
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          path: dist
          merge-multiple: true
      - uses: pypa/gh-action-pypi-publish@release/v1
