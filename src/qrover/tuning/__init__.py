"""Many runs: seeds × methods × settings, in local processes or on Ray, and their comparison."""
