"""What the tests and the benchmarks share: made-up checkpoints, local servers, a GPU stand-in."""
