"""Fast learning on large sparse data: sampling, embeddings, factorisation and embedding tables."""

import lazy_loader

from graphmill.base.version import VERSION

__version__ = VERSION
# The exports are listed once, in __init__.pyi, and each is imported at its first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
