# Copy to .github/workflows/dejarun.yml in your agent's repository. Set the repository variable
# DEJARUN_SOURCE to what pip should install: git+https://HOST/PATH/dejarun.git@COMMIT, or a path.
# "support" and "carrier" stand for your own replay suite and canary.

name: dejarun

on:
  pull_request:
  schedule:
    - cron: "17 3 * * *"

permissions:
  contents: read

jobs:
  # On each change. It needs no key and no network.
  replay:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with: {python-version: "3.12"}
      - run: pip install "$DEJARUN_SOURCE" -r requirements.txt
        env:
          DEJARUN_SOURCE: ${{ vars.DEJARUN_SOURCE }}
      - run: dejarun run support --no-store --junit dejarun.xml
      # Shows what changed on the job's page. It replaces no trace.
      - run: dejarun refresh support --failing --keep-answers --markdown >> "$GITHUB_STEP_SUMMARY"
        if: failure()
      - uses: actions/upload-artifact@v6
        if: always()
        with: {name: dejarun-results, path: dejarun.xml}

  # Nightly, in place of the daemon.
  canary:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    concurrency: dejarun-nightly
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with: {python-version: "3.12"}
      - run: pip install "$DEJARUN_SOURCE" -r requirements.txt
        env:
          DEJARUN_SOURCE: ${{ vars.DEJARUN_SOURCE }}
      # The state holds open incidents and waiting alerts; without it each night alerts afresh.
      # Any pull request can read the cache, so a public repository keeps none.
      - uses: actions/cache/restore@v5
        with:
          path: .dejarun
          key: dejarun-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: dejarun-
      - run: dejarun run carrier
        env:
          ALERT_URL: ${{ secrets.ALERT_URL }}
      - uses: actions/cache/save@v5
        if: always() && github.event.repository.private
        with:
          path: .dejarun
          key: dejarun-${{ github.run_id }}-${{ github.run_attempt }}
