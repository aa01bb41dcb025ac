"""Reads from a Sharer's state which of its tensors have a usual factor. docs/formats.md has the layout."""

import io

from gradwire import Sharer

_INDEX_OFFSET = 72
_WORD = 4
_FACTOR_WORD = 24  # In a tensor's history.


def tensors_with_a_usual_factor(sharer: Sharer, stream: int) -> set[int]:
    """Their indices. These are the tensors whose results have been reported as used. It waits for the GPU."""
    state = io.BytesIO(sharer.state(stream=stream))
    state.seek(_INDEX_OFFSET)

    def number() -> int:
        return int.from_bytes(state.read(8), "little")

    def items(width: int) -> bytes:
        return state.read(width * number())

    _codec, _arrangement, _history = items(1), items(1), items(_WORD)
    names = set()
    for _ in range(number()):
        name, _elements, history = items(1), number(), items(_WORD)
        if any(history[_WORD * _FACTOR_WORD :][:_WORD]):
            names.add(name.decode())
    return {index for index, tensor in enumerate(sharer.tensors) if tensor.name in names}
