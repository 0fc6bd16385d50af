name: LoRA conformance, nightly
on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

jobs:
  conformance:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          path: sglang
      - uses: actions/checkout@v4
        with:
          repository: ${{ vars.LORA_CONFORMANCE_REPOSITORY }}
          path: suite
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: suite/constraints.txt
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/lora-conformance
            ~/.triton/cache
          key: lora-conformance-${{ github.run_id }}
          restore-keys: lora-conformance-
      - run: pip install -c suite/constraints.txt ./suite
      - run: lora-conformance run --sglang sglang --profile nightly --minutes 60 --report-dir report --junitxml=report/junit.xml
      - if: ${{ !cancelled() }}
        run: cat report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: lora-conformance
          path: report
