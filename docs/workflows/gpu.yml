name: LoRA conformance, GPU
on:
  push:
    branches: [main]
  workflow_dispatch:

jobs:
  conformance:
    # The runner's Python holds SGLang's own torch and Triton, and nvcc is on its PATH.
    runs-on: [self-hosted, linux]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          path: sglang
      - uses: actions/checkout@v4
        with:
          repository: ${{ vars.LORA_CONFORMANCE_REPOSITORY }}
          path: suite
      # Without the constraints, so that the runner's torch and Triton stay.
      - run: python3 -m pip install ./suite
      - run: >-
          lora-conformance run --sglang sglang --device cuda --profile gpu -n 8
          --report-dir report --junitxml=report/junit.xml
      - if: ${{ !cancelled() }}
        run: cat report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: lora-conformance-gpu
          path: report
