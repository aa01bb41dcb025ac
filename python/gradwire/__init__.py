"""Gradient averaging at about 1 bit an element. For PyTorch, see gradwire.torch."""

from ._arrays import Span
from ._callbacks import Collectives
from ._codec import Codec, CodecStats, TensorSpec
from ._library import Error, ErrorCode, version
from ._records import Budget, Health, Nd4jOptions, Regrouped, Resumed, Route, SharerStats, TensorHealth
from ._sharer import Bucket, Sharer
from ._transport import Transport, in_process_transports

__all__ = [
    "Bucket",
    "Budget",
    "Codec",
    "CodecStats",
    "Collectives",
    "Error",
    "ErrorCode",
    "Health",
    "Nd4jOptions",
    "Regrouped",
    "Resumed",
    "Route",
    "Sharer",
    "SharerStats",
    "Span",
    "TensorHealth",
    "TensorSpec",
    "Transport",
    "in_process_transports",
    "version",
]

# Pickles and tracebacks then name this module, and not a private one, which may move.
for _name in __all__:
    globals()[_name].__module__ = __name__
