name: LoRA conformance, nightly
on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

env:
  # Fill these in.
  SUITE_REPOSITORY: OWNER/lora-conformance
  SUITE_REF: main

jobs:
  conformance:
    runs-on: ubuntu-latest
    timeout-minutes: 105
    steps:
      - uses: actions/checkout@v6
        with:
          path: sglang
          persist-credentials: false
      - uses: actions/checkout@v6
        with:
          repository: ${{ env.SUITE_REPOSITORY }}
          ref: ${{ env.SUITE_REF }}
          path: suite
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/cache@v5
        with:
          path: |
            ~/.cache/lora-conformance
            ~/.triton/cache
          key: lora-conformance-${{ github.run_id }}
          restore-keys: lora-conformance-
      - run: pip install -c suite/constraints.txt "./suite[http]"
      # With no base, a fault counts unless it is on record, however old it is.
      # With `exec`, a cancellation reaches the suite and not its shell, and the report says so.
      - run: >-
          exec lora-conformance run --sglang sglang --base none --profile nightly --minutes 60
          --report-dir report --junitxml=report/junit.xml
        timeout-minutes: 90
      - if: ${{ always() && hashFiles('report/summary.md') != '' }}
        run: cat report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ always() }}
        uses: actions/upload-artifact@v7
        with:
          name: lora-conformance-${{ github.run_attempt }}
          path: report
