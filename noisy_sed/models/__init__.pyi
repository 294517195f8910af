from .cnn import Baseline as Baseline
from .cnn import Compact as Compact
from .cnn import DenSE as DenSE
from .head import Head as Head
from .registry import MODELS as MODELS
from .registry import Numerics as Numerics
from .registry import register_model as register_model
