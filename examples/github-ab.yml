# Fails a pull request that makes the project's operators slower. Copy it to .github/workflows/.
#
# It expects the operators in ops.py and one call a line in cases.txt, such as: ops.swish(T([4096]))
# For pytest-benchmark tests, install pytest-benchmark and write --pytest tests/benchmarks in the place of --cases and --load.
# For compiled code, add a build in place, such as --build 'python setup.py build_ext --inplace'.
name: Operator performance

env:
  # What pip installs opperf from. It stands here, since a pull request from a fork gets no variables of the repository.
  OPPERF_SOURCE: git+https://example.com/opperf@main

on: pull_request

permissions:
  contents: read

concurrency:
  group: opperf-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ab:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - name: Check out the pull request, merged into its base
        uses: actions/checkout@v5
        with:
          fetch-depth: 2 # the merge's first parent is the base
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Install
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install "$OPPERF_SOURCE"

      # Both versions take turns on this runner, so its speed and its noise cancel.
      - name: Compare
        run: |
          opperf ab --cases cases.txt --load ops.py --base HEAD^ \
            --threads 1 --threshold 5% --fail-on-slower \
            -o opperf/ab.md -o opperf/ab.json -o opperf/ab.html

      - name: Write the job summary
        if: ${{ !cancelled() && hashFiles('opperf/ab.md') != '' }}
        run: cat opperf/ab.md >> "$GITHUB_STEP_SUMMARY"

      - name: Keep the page and the JSON
        if: ${{ !cancelled() && hashFiles('opperf/ab.json') != '' }}
        uses: actions/upload-artifact@v6
        with:
          name: opperf
          path: opperf/
