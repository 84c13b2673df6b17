"""Speed measurements of Headrace and its peers. Run `python -m benchmarks --help`."""
