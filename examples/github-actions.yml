# Copy this to .github/workflows/parity.yml. It expects qparity's source in third_party/qparity, as
# a submodule or a copy, and your scenarios in scenarios/.
name: parity

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  parity:
    runs-on: ubuntu-latest
    container: debian:12
    steps:
      - name: Install git, which submodules need
        run: apt-get update && apt-get install --yes --no-install-recommends ca-certificates git

      - uses: actions/checkout@v4
        with:
          submodules: true

      # The package is built once for each version of qparity.
      - uses: actions/cache/restore@v4
        id: package
        with:
          path: third_party/qparity/dist
          key: qparity-${{ hashFiles('third_party/qparity/**') }}

      - name: Build qparity
        if: steps.package.outputs.cache-hit != 'true'
        run: third_party/qparity/scripts/deb

      - name: Cache it, even if a later step fails
        if: steps.package.outputs.cache-hit != 'true'
        uses: actions/cache/save@v4
        with:
          path: third_party/qparity/dist
          key: ${{ steps.package.outputs.cache-primary-key }}

      - name: Install qparity
        run: apt-get install --yes ./third_party/qparity/dist/qparity_*.deb

      # A divergence fails the job, and is annotated with its step, layer and cause.
      - name: Compare the engines
        run: qparity run scenarios/*.toml --steps 200 --out runs --junit parity.xml

      - name: Write a report for each run, and for each of its stages
        if: failure()
        run: find runs -name eager.h5 -printf '%h\0' | xargs -0 -r -n 1 qparity report

      # Whoever can read the repository can download these. A report has statistics of every tensor,
      # and the worst elements where the sides differ. The dumps, with whole batches and weights,
      # stay behind.
      - name: Keep the JUnit file and the reports
        if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: parity
          path: |
            parity.xml
            runs/**/report.html
