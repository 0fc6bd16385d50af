name: LoRA conformance
# No `paths` filter: a required check that a filter skips stays pending, and blocks the merge.
on: pull_request

permissions:
  contents: read

concurrency:
  group: lora-conformance-${{ github.ref }}
  cancel-in-progress: true

env:
  # Fill these in. Repository variables would not do, since a pull request from a fork gets none.
  SUITE_REPOSITORY: OWNER/lora-conformance
  SUITE_REF: main

jobs:
  conformance:
    runs-on: ubuntu-latest
    timeout-minutes: 25
    steps:
      - uses: actions/checkout@v6
        with:
          path: sglang
          # The pull request is checked out as merged into its base branch, which is the first parent.
          fetch-depth: 2
          persist-credentials: false
      # Nothing is installed unless the package is touched.
      - id: package
        run: >-
          git -C sglang diff --quiet HEAD^1 HEAD -- python/sglang
          ':!*/test/*' ':!*/multimodal_gen/*' ':!*/.*' ':!*.md' || echo changed=true >> "$GITHUB_OUTPUT"
      - if: ${{ steps.package.outputs.changed }}
        uses: actions/checkout@v6
        with:
          repository: ${{ env.SUITE_REPOSITORY }}
          ref: ${{ env.SUITE_REF }}
          path: suite
          persist-credentials: false
      - if: ${{ steps.package.outputs.changed }}
        uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # A cache that a pull request saves serves no other, so this takes the nightly run's.
      - if: ${{ steps.package.outputs.changed }}
        uses: actions/cache/restore@v5
        with:
          path: |
            ~/.cache/lora-conformance
            ~/.triton/cache
          key: lora-conformance-${{ github.run_id }}
          restore-keys: lora-conformance-
      - if: ${{ steps.package.outputs.changed }}
        run: pip install -c suite/constraints.txt "./suite[http]"
      # With `exec`, a cancellation reaches the suite and not its shell, and the report says so.
      - if: ${{ steps.package.outputs.changed }}
        run: >-
          exec lora-conformance run --sglang sglang --base HEAD^1 --profile change --allow-unreached --annotations
          --report-dir report --junitxml=report/junit.xml
        timeout-minutes: 15
      - if: ${{ always() && hashFiles('report/summary.md') != '' }}
        run: cat report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ always() && steps.package.outputs.changed }}
        uses: actions/upload-artifact@v7
        with:
          name: lora-conformance-${{ github.run_attempt }}
          path: report
