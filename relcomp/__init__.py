"""A sparse relational-algebra engine for compositional probability models."""

import lazy_loader

# The names are listed in __init__.pyi. Each loads on first use, so `relcomp --help` is instant.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
