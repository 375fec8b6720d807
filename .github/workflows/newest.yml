# Shows early what the next release of a dependency will break. `test` runs on the versions of constraints.txt.
name: newest
on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:
jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        # generator: begin
        with:
          fetch-depth: 0
        # generator: end
      - uses: actions/setup-python@v5
        with:
          python-version: "3.14"
      - run: pip install --upgrade --upgrade-strategy eager --editable '.[dev]'
      - run: pytest -n 2 --dist worksteal
