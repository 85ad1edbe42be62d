"""Speed against the vendor libraries and upstream TileLang. Run `python -m benchmarks`."""
