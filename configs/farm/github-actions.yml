# A workflow for a self-hosted runner that has phones attached and mobilize installed. GitHub itself has not been tried.
# The repository holds suite.toml, and a step of yours puts the bundles where it names them.
name: phones
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  farm:
    runs-on: self-hosted
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - name: Measure
        # A phone that dropped out (exit 3) gets a second chance. A missed budget (exit 1) doesn't.
        run: |
          mobilize farm suite.toml --out results || { [ $? = 3 ] && mobilize farm suite.toml --out results --resume; }
      - name: Summarize
        if: always()
        run: cat results/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: phone-report
          path: results
