name: GPU

# No pull_request trigger: a fork could edit away any condition here, and run its code on our
# machine. A pull request from a branch of this repository is covered by its push.
on:
  push:
    branches: ["**"]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: python3 -m benchmarks.gpu_check --out results/gpu
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu-report
          path: |
            results/gpu/*.json
            results/gpu/*.log
