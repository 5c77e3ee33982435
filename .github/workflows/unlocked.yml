# Run CI without constraints.txt, to detect an upstream release that breaks a plain `pip install`.
name: Unlocked dependencies

on:
  schedule:
    - cron: "23 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yml
    with:
      unlocked: true
