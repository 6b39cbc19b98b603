"""Bandits: choose among arms, live or in many simulated runs, with little regret."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
