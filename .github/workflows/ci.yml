name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
    inputs:
      unlocked:
        description: Install the latest releases instead of those in constraints.txt
        type: boolean
        default: false

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  run:
    runs-on: ubuntu-24.04
    # The checks install Debian's packages. Ubuntu has Chromium only as a snap.
    container: python:3.14-bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-node@v7
        with:
          node-version: 26
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - run: CONSTRAINTS=${{ !inputs.unlocked && 'constraints.txt' || '' }} .ci/run
