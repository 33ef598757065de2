# Measures the project's operators each night, and fails when they have taken a step. Copy it to .github/workflows/.
#
# It expects the operators in ops.py and one call a line in cases.txt, such as: ops.swish(T([4096]))
name: Nightly operator performance

env:
  # What pip installs opperf from.
  OPPERF_SOURCE: git+https://example.com/opperf@main

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: opperf-nightly

jobs:
  nightly:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Install
        run: |
          sudo apt-get update && sudo apt-get install -y valgrind
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install "$OPPERF_SOURCE"

      - name: Fetch the earlier nights
        uses: actions/cache/restore@v5
        with:
          path: nights
          key: opperf-nights-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: opperf-nights-

      # A case that fails gives status 1. It is saved all the same, and the history reports it.
      - name: Measure
        run: |
          opperf run --cases cases.txt --load ops.py --metric instructions \
            -o "nights/$(date -u +%Y%m%d-%H%M%S).json" || [ $? -eq 1 ]
          find nights -name '*.json' | sort -r | tail -n +91 | xargs -r rm

      - name: Keep the nights
        uses: actions/cache/save@v5
        with:
          path: nights
          key: opperf-nights-${{ github.run_id }}-${{ github.run_attempt }}

      # Counts are the gate, since they repeat on any runner. Times show what counts cannot see.
      - name: Look for steps
        run: |
          [ "$(find nights -name '*.json' | wc -l)" -gt 1 ] || exit 0
          opperf history nights --recent 1 -o opperf/times.md -o opperf/times.html || true
          opperf history nights --metric instructions --fail-on-slower --recent 1 \
            -o opperf/counts.md -o opperf/counts.html

      - name: Write the job summary
        if: ${{ !cancelled() && hashFiles('opperf/*.md') != '' }}
        run: cat opperf/*.md >> "$GITHUB_STEP_SUMMARY"

      - name: Keep the pages
        if: ${{ !cancelled() && hashFiles('opperf/*.html') != '' }}
        uses: actions/upload-artifact@v6
        with:
          name: opperf
          path: opperf/
