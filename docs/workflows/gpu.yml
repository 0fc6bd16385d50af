name: LoRA conformance, GPU
# Not on pull requests, which would run a stranger's code on your machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

env:
  # Fill these in.
  SUITE_REPOSITORY: OWNER/lora-conformance
  SUITE_REF: main

jobs:
  conformance:
    # The runner's Python holds SGLang's own torch and Triton, and nvcc is on its PATH.
    runs-on: [self-hosted, linux]
    timeout-minutes: 40
    steps:
      # A self-hosted runner keeps its workspace. If a step below fails, the last job's report must be gone.
      - run: rm -rf report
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
      # Without the constraints, so that the runner's torch and Triton stay.
      - run: python3 -m pip install ./suite
      # With `exec`, a cancellation reaches the suite and not its shell, and the report says so.
      - run: >-
          exec lora-conformance run --sglang sglang --device cuda --profile gpu -n 8
          --report-dir report --junitxml=report/junit.xml
        timeout-minutes: 30
      - if: ${{ always() && hashFiles('report/summary.md') != '' }}
        run: cat report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ always() }}
        uses: actions/upload-artifact@v7
        with:
          name: lora-conformance-gpu-${{ github.run_attempt }}
          path: report
