"""The plain data that a Sharer takes and gives."""

import ctypes
import math
from dataclasses import dataclass

from . import _abi
from ._codec import CodecStats, codec_stats
from ._library import Error, choice, integer, native, nonzero


@dataclass(frozen=True, kw_only=True)
class Nd4jOptions:
    """Sharing in ND4J's messages, with ND4J's defaults."""

    policy: str = "adaptive"  # Or "fixed" or "target-sparsity".
    threshold: float = 1e-4
    min_sparsity: float = 1e-4
    max_sparsity: float = 1e-2
    target_sparsity: float = 1e-3
    factor: float = 0.9659363289248456
    clip_multiple: float = 5
    clip_period: int = 5  # 0 never clips.
    sum: bool = False  # Give the sum over ranks in place of the mean.


@dataclass(frozen=True)
class Route:
    """How a step's gradients travel."""

    exchange: str  # Never "auto".
    across_nodes: str  # The same, except for "two-level".
    bytes_sent: int  # In a step of one bucket, by the rank that sends most.
    in_node_bytes: int
    notice: str  # Why two levels are not in use, where one might expect them.
    shaped: bool  # Whether the rounding is shaped to the gradients.


@dataclass(frozen=True)
class Budget:
    """The bits in force, each a number or "dense". All ranks have the same."""

    bits: float | str  # Of the tensors that set_bits has not named.
    automatic: bool  # The Sharer chooses `bits`.
    measuring: bool  # It is still trying budgets, and `bits` is the one on trial.
    resting: bool  # All tensors are dense, and the residuals have drained, so steps skip them.
    reason: str  # What the Sharer has chosen and why. Empty if it has not.
    tensors: dict[str, float | str]


@dataclass(frozen=True)
class TensorHealth:
    """How well results stand in for gradients, as this rank sees it. "Recent" is about the last 16 steps."""

    gradient_norm: float  # Of this rank's own last gradient, without the loss scale.
    worst_rows: float  # The recent results' energy over the gradients', in the row that is worse than 95%.
    residual_steps: float  # The residual's norm over that of a recent gradient.


@dataclass(frozen=True)
class Health:
    total: TensorHealth  # Norms are over all tensors, and worst_rows is the largest.
    tensors: dict[str, TensorHealth]


@dataclass(frozen=True)
class Resumed:
    ranks: int  # That saved it.
    exact: bool  # Otherwise each rank got the mean of the saved residuals.
    attachment: bytes  # What this rank gave to save, or rank 0 if the number of ranks has changed.


@dataclass(frozen=True)
class Regrouped:
    """What Sharer.regroup found. Only `behind` and `fresh` differ between ranks."""

    steps: int  # The group goes on after so many, counted since its first Sharers were made.
    source: int  # A rank that has had the results of all those steps.
    behind: bool  # This rank has not, or has had others. It must take its model from `source`.
    any_behind: bool
    fresh: bool  # This rank's residuals start from zero.
    lost: int  # How many ranks of the source's last group have not brought their residuals.


@dataclass(frozen=True)
class SharerStats:
    """This rank's totals since construction."""

    steps: int
    bytes_sent: int  # Handed to the transport for peers, headers and padding included.
    in_node_bytes: int  # The float32 legs of "two-level", which bytes_sent leaves out.
    dense_bytes: int  # What a float32 ring all-reduce would have sent.
    encode_seconds: float
    exchange_seconds: float
    decode_seconds: float
    nd4j_threshold: float  # The next step's threshold; 0 with the native codec.
    nd4j_bitmap_steps: int
    codec: CodecStats
    dense_own_type_bytes: int  # Like dense_bytes, for an all-reduce in the gradients' own types.


def nd4j_options(options: Nd4jOptions) -> _abi.Nd4jOptions:
    if options.clip_period < 0:
        raise Error(f"clip_period must be at least 0, not {options.clip_period}")
    reals = ("threshold", "min_sparsity", "max_sparsity", "target_sparsity", "factor", "clip_multiple")
    return _abi.Nd4jOptions(
        policy=choice("policy", options.policy, _abi.POLICIES),
        clip_period=integer("clip_period", options.clip_period) or -1,
        sum=bool(options.sum),
        **{name: nonzero(name, getattr(options, name)) for name in reals},
    )


def bits_to_c(bits: float | str) -> float:
    if isinstance(bits, str):
        if bits in _abi.BUDGETS:
            return _abi.BUDGETS[bits]
    elif 0 < bits < math.inf:
        return bits
    raise Error(f'bits must be above 0 and finite, or "auto" or "dense", not {bits!r}')


def budget(found: _abi.Budget, tensors: dict[str, float]) -> Budget:
    def named(bits: float) -> float | str:
        return "dense" if bits == _abi.BUDGETS["dense"] else bits

    flags = bool(found.automatic), bool(found.measuring), bool(found.resting)
    each = {name: named(bits) for name, bits in tensors.items()}
    return Budget(named(found.bits), *flags, found.reason.decode(), each)


def take_bytes(owned: _abi.Bytes) -> bytes:
    """Copies and frees what the library handed over."""
    try:
        # ctypes.string_at stops at 2 GiB.
        return bytes((ctypes.c_char * owned.bytes).from_address(owned.data)) if owned.data else b""
    finally:
        native()["free"](owned.data)


def route(found: _abi.Route) -> Route:
    names = _abi.EXCHANGES[found.exchange], _abi.EXCHANGES[found.across_nodes]
    notice = found.notice.decode(errors="replace")
    return Route(*names, found.bytes_sent, found.in_node_bytes, notice, bool(found.shaped))


def tensor_health(found: _abi.Health) -> TensorHealth:
    return TensorHealth(found.gradient_norm, found.worst_rows, found.residual_steps)


def resumed(found: _abi.Resumed) -> Resumed:
    return Resumed(found.ranks, bool(found.exact), take_bytes(found.attachment))


def regrouped(found: _abi.Regrouped) -> Regrouped:
    flags = bool(found.behind), bool(found.any_behind), bool(found.fresh)
    return Regrouped(found.steps, found.source, *flags, found.lost)


def sharer_stats(totals: _abi.SharerStats, codec: _abi.CodecStats) -> SharerStats:
    return SharerStats(
        codec=codec_stats(codec), **{name: getattr(totals, name) for name, *_ in totals._fields_}
    )
