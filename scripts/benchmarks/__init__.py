"""The sections of `scripts/bench.py`. Each has `run_section(config)`, which prints its tables."""
