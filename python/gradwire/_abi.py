"""gradwire.h and detail.h, as ctypes sees them."""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_char_p,
    c_double,
    c_float,
    c_int32,
    c_int64,
    c_uint64,
    c_void_p,
    sizeof,
)
from typing import Any

CPU, CUDA = range(2)
RESIDUAL, DROPPED = range(2)
BUDGETS = {"auto": -1.0, "dense": float("inf")}
# In the order of their numbers.
DTYPES = ("float32", "float16", "bfloat16")
ROUNDINGS = ("nearest", "toward-zero")
EXCHANGES = ("auto", "gather", "sharded", "two-level", "dense", "reduce-scatter")
POLICIES = ("adaptive", "fixed", "target-sparsity")

VIEW_FORMAT = "Qqi4x"  # gradwire_view, for the struct module.


def _fields(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


class Device(Structure):
    _fields_ = _fields(kind=c_int32, index=c_int32)


class Bytes(Structure):
    _fields_ = _fields(data=c_void_p, bytes=c_int64)


class TensorSpec(Structure):
    _fields_ = _fields(name=c_char_p, elements=c_int64, dtype=c_int32)


class Shape(Structure):
    _fields_ = _fields(sizes=POINTER(c_int64), dimensions=c_int64)


class Sized(Structure):
    _fields_ = _fields(size=c_uint64)

    def __init__(self, **fields: Any) -> None:
        super().__init__(size=sizeof(self), **fields)


class CodecOptions(Sized):
    _fields_ = _fields(
        bits=c_double,
        no_guard=c_int32,
        threads=c_int32,
        rounding=c_int32,
        track_dropped=c_int32,
        decay=POINTER(c_double),
        step_size=c_double,
        guard=c_int64,
    )


class CodecStats(Sized):
    _fields_ = _fields(
        steps=c_int64,
        skipped_steps=c_int64,
        deferred_tiles=c_int64,
        guard_clips=c_int64,
        density=c_double,
        slot_fill=c_double,
        dropped_norm=c_double,
        residual_norm=c_double,
    )


AllToAll = CFUNCTYPE(c_int32, c_void_p, POINTER(Bytes), POINTER(Bytes), c_void_p)
InPlace = CFUNCTYPE(c_int32, c_void_p, c_void_p, c_int64, c_void_p)
InPlace16 = CFUNCTYPE(c_int32, c_void_p, c_void_p, c_int64, c_int32, c_void_p)
OnHost = CFUNCTYPE(c_int32, c_void_p, c_void_p, c_int64)
LastError = CFUNCTYPE(c_void_p, c_void_p)
Sink = CFUNCTYPE(None, c_char_p, c_char_p, c_char_p)


class Collectives(Sized):
    _fields_ = _fields(
        context=c_void_p,
        rank=c_int32,
        ranks=c_int32,
        all_to_all=AllToAll,
        all_gather=InPlace,
        all_reduce=InPlace,
        all_gather_host=OnHost,
        last_error=LastError,
        queued=c_int64,
        all_reduce_16=InPlace16,
    )


class Nd4jOptions(Sized):
    _fields_ = _fields(
        policy=c_int64,
        threshold=c_double,
        min_sparsity=c_double,
        max_sparsity=c_double,
        target_sparsity=c_double,
        factor=c_double,
        clip_multiple=c_double,
        clip_period=c_int32,
        sum=c_int32,
    )


class SharerOptions(Sized):
    _fields_ = _fields(
        codec=POINTER(CodecOptions),
        nd4j=POINTER(Nd4jOptions),
        loss_scale=c_void_p,
        node=POINTER(c_int32),
        exchange=c_int32,
        rollback=c_int32,
        no_rollback=c_int64,
        shapes=POINTER(Shape),
        no_shaping=c_int64,
        least_bits=c_double,
        slack=c_double,
        no_rebalance=c_int64,
        pack_residuals=c_int64,
    )


class Route(Sized):
    _fields_ = _fields(
        exchange=c_int32,
        across_nodes=c_int32,
        bytes_sent=c_int64,
        in_node_bytes=c_int64,
        notice=c_char_p,
        shaped=c_int64,
    )


class Budget(Sized):
    _fields_ = _fields(bits=c_double, automatic=c_int64, measuring=c_int64, resting=c_int64, reason=c_char_p)


class SharerStats(Sized):
    _fields_ = _fields(
        steps=c_int64,
        bytes_sent=c_int64,
        in_node_bytes=c_int64,
        dense_bytes=c_int64,
        encode_seconds=c_double,
        exchange_seconds=c_double,
        decode_seconds=c_double,
        nd4j_threshold=c_double,
        nd4j_bitmap_steps=c_int64,
        dense_own_type_bytes=c_int64,
    )


class Health(Sized):
    _fields_ = _fields(gradient_norm=c_double, worst_rows=c_double, residual_steps=c_double)


class Resumed(Sized):
    _fields_ = _fields(ranks=c_int32, exact=c_int32, attachment=Bytes)


class Regrouped(Sized):
    _fields_ = _fields(
        steps=c_int64, source=c_int32, behind=c_int32, any_behind=c_int32, fresh=c_int32, lost=c_int64
    )


_status, _pointer, _count = c_int32, c_void_p, c_int64

# The result's type, and then the arguments'.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "last_error": (c_char_p,),
    "free": (None, _pointer),
    "detail_list_commands": (_status, Sink),
    "detail_run_command": (_status, c_char_p, _pointer, _pointer, _count, Sink),
    "stream_wait": (_status, Device, _pointer, _pointer),
    "device_of": (_status, Device, _pointer, _pointer),
    "codec_create": (_status, Device, _pointer, _count, _pointer, _pointer),
    "codec_destroy": (None, _pointer),
    "codec_get_message_bytes": (_status, _pointer, _pointer),
    "codec_encode": (_status, _pointer, _pointer, _count, _pointer, _count, _pointer),
    "codec_decode": (_status, _pointer, _pointer, _count, _pointer, _count, c_float, _pointer),
    "codec_get_stats": (_status, _pointer, _pointer, _pointer),
    "codec_read": (_status, _pointer, c_int32, _count, _pointer, _count, _pointer),
    "transport_create_in_process": (_status, Device, c_int32, c_double, _pointer),
    "transport_create": (_status, Device, _pointer, c_double, _pointer),
    "transport_detach": (None, _pointer),
    "transport_destroy": (None, _pointer),
    "bucket_create": (_status, _pointer, _pointer, _count, _pointer),
    "bucket_destroy": (None, _pointer),
    "sharer_create": (_status, _pointer, _pointer, _count, _pointer, _pointer),
    "sharer_decline": (_status, _pointer, c_char_p),
    "sharer_destroy": (None, _pointer),
    "sharer_average": (_status, _pointer, _pointer, _count, _pointer),
    "sharer_start": (_status, _pointer, _pointer, _pointer, _count, _pointer),
    "sharer_choose_with": (_status, _pointer, _pointer),
    "sharer_collect": (_status, _pointer, _pointer),
    "sharer_wait": (_status, _pointer, _pointer),
    "sharer_synchronize": (_status, _pointer, _pointer),
    "sharer_set_bits": (_status, _pointer, c_double, _pointer, _count, _pointer),
    "sharer_applied": (_status, _pointer, _pointer, _count, _pointer),
    "sharer_applied_value": (_status, _pointer, c_float, _pointer),
    "sharer_roll_back": (_status, _pointer, _pointer),
    "sharer_give_back": (_status, _pointer, _count, _pointer, _pointer),
    "sharer_get_state": (_status, _pointer, _pointer, _pointer),
    "sharer_restore": (_status, _pointer, _pointer, _count, _pointer, _pointer),
    "sharer_save": (_status, _pointer, c_char_p, _pointer, _count, _pointer),
    "sharer_load": (_status, _pointer, c_char_p, _pointer, _pointer),
    "sharer_regroup": (_status, _pointer, _pointer, c_int32, _pointer, _pointer),
    "sharer_copy_residuals": (_status, _pointer, _pointer, _count, _pointer),
    "sharer_read": (_status, _pointer, c_int32, _count, _pointer, _count, _pointer),
    "sharer_get_usual_factors": (_status, _pointer, _pointer, _count, _pointer),
    "sharer_get_health": (_status, _pointer, _pointer, _pointer, _count, _pointer),
    "sharer_get_route": (_status, _pointer, _pointer),
    "sharer_get_budget": (_status, _pointer, _pointer, _pointer, _count),
    "sharer_get_shard": (_status, _pointer, _count, c_int32, _pointer, _pointer),
    "sharer_get_stats": (_status, _pointer, _pointer, _pointer, _pointer),
}
