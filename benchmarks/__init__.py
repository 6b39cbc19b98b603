"""Speed and memory beside the peers. Run one part with `python -m benchmarks.NAME`."""
