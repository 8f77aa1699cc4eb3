"""Side-by-side measurements. Run `python -m benchmarks` from the repository root, with nothing else running."""
