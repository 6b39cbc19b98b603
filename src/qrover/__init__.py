"""Turn a model (`solve`), a log (`fit`) or a simulator (`train`) into a policy, and learn how good it is."""

import lazy_loader

from qrover.core.concurrency import watch_forks as _watch_forks

# The names are listed in __init__.pyi, and each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.1.0"
_watch_forks()
