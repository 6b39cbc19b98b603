"""Choosing where the sweeps run."""

from qrover.core.errors import InputError
from qrover.planning.sweeps import Sweeper


def sweeper_for(device: str) -> type[Sweeper]:
    if device == "cpu":
        return Sweeper
    try:
        from numba import cuda

        usable = cuda.is_available()
    except Exception:  # what a missing driver raises differs from version to version
        usable = False
    if not usable:
        raise InputError(
            'device="cuda" found no usable GPU. It needs an NVIDIA card with its driver, and the cuda extra '
            '(in qrover\'s source folder: pip install ".[cuda]"). Leave the device out to use the CPU.'
        )
    from qrover.planning.gpu import GpuSweeper

    return GpuSweeper
