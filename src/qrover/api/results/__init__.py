"""The results that users hold. Opening a saved one loads neither Numba nor JAX."""
