"""Independent random streams from one seed."""

import json
import zlib

import numpy as np

from qrover.core.arrays import Array


def derive_seed(seed: int, purpose: str, count: int = 0) -> int:
    """A seed for one purpose. It is below 2**30, so a simulator can add to it and still fit 32 bits."""
    return int(np.random.SeedSequence([seed, zlib.crc32(purpose.encode()), count]).generate_state(1)[0] >> 2)


def random_stream(seed: int, purpose: str, count: int = 0) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, purpose, count))


def stream_state(rng: np.random.Generator) -> Array:
    """A generator's position, as an array for a checkpoint."""
    return np.frombuffer(json.dumps(rng.bit_generator.state).encode(), np.uint8)


def restore_stream(rng: np.random.Generator, state: Array) -> None:
    rng.bit_generator.state = json.loads(state.tobytes())
