"""The networks. A model maps `(patches, train)` to `(logits, embedding)`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
