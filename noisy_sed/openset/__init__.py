"""Open-set identification on vectors: KSE, other outlier detectors, and classifiers with an out-of-set class.

Names are imported on first use, so that `kse` does not import scikit-learn. `__init__.pyi` lists them.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
