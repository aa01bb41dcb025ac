"""Loads the states of a sharded model's ranks, also onto another mesh."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

import gradwire
from gradwire.torch._fsdp.boxes import Box, Key, sizes_of, slices_of, tile
from gradwire.torch._process_group import current_stream
from gradwire.torch._state_file import DROPPED, RESIDUALS, StateFile, blank_file
from gradwire.torch._team import Team


class _Piece(NamedTuple):
    """What one saved rank had of one parameter."""

    box: Box
    replica: int
    replicas: int
    generation: int
    flags: int
    usual_factor: float  # Its values count at this factor. It is 0 if none was known.


class _Holding(NamedTuple):
    """What a rank was given, and what it needs."""

    pieces: list[tuple[str, _Piece]]  # With their parameters.
    needs: dict[str, Box]
    own_files: set[tuple[int, int, int]]  # The replica, the replicas and the generation of each.


def resume(
    sharer: gradwire.Sharer, team: Team, files: Sequence[StateFile], numbers: Mapping[str, str]
) -> gradwire.Resumed:
    """Collective. `numbers` has FSDP's number of the shard of each of the Sharer's tensors."""
    keys = {tensor.name: Key(tensor.name) for tensor in sharer.tensors}
    pieces = team.together(lambda: _pieces_in(files, keys, numbers))
    own = [file for file in files if file.elements.keys() == keys.keys()]
    holdings = team.gather(
        _Holding(
            list(pieces),
            {key.parameter: key.box for key in keys.values()},
            {(file.header.rank, file.header.ranks, file.header.generation) for file in own},
        )
    )
    saved = _sources_in(holdings)
    stream = current_stream(torch.device(sharer.device))
    if _all_have_their_files(holdings, team):
        states = {file.header.rank: file.data.tobytes() for file in own}
        return team.together(lambda: sharer.restore(list(states.values()), stream=stream))

    every = [piece for sources in saved.values() for piece in sources]
    flags = RESIDUALS * any(piece.flags & RESIDUALS for piece in every)
    flags |= DROPPED * any(piece.flags & DROPPED for piece in every)
    elements = {tensor.name: tensor.elements for tensor in sharer.tensors}
    generation = max(piece.generation for piece in every)
    _require_boxes(holdings)
    # A parameter gets the largest usual factor of its pieces, and the others are rescaled to that.
    usual = {parameter: max(piece.usual_factor for piece in sources) for parameter, sources in saved.items()}
    factors = {name: usual[key.parameter] for name, key in keys.items()}
    merged = blank_file(elements, factors, flags, generation, sharer.rank, sharer.ranks)
    places = {key.parameter: (name, key.box) for name, key in keys.items()}
    for flag in (flag for flag in (RESIDUALS, DROPPED) if flag & flags):
        for parameter, sources in sorted(saved.items()):
            whole = torch.zeros(Key(parameter).shape, dtype=torch.float32, device=sharer.device)
            for piece in (
                piece for piece, rank in sources.items() if rank == team.rank and piece.flags & flag
            ):
                file, name = pieces[parameter, piece]
                sizes = sizes_of(piece.box)
                values = torch.from_numpy(np.array(file.arrays[flag][name][: math.prod(sizes)]))
                # The Sharer takes the mean over the new replicas.
                share = sharer.ranks / piece.replicas
                if piece.usual_factor:
                    share *= piece.usual_factor / usual[parameter]
                whole[slices_of(piece.box)].add_(values.view(sizes).to(sharer.device), alpha=share)
            for group in team.inside:
                dist.all_reduce(whole, group=group)
            if parameter in places and flag in merged.arrays:
                name, box = places[parameter]
                merged.arrays[flag][name][:] = whole[slices_of(box)].flatten().cpu().numpy()
    resumed = team.together(lambda: sharer.restore([merged.seal().tobytes()], stream=stream))
    return dataclasses.replace(resumed, ranks=every[0].replicas)


def _pieces_in(
    files: Sequence[StateFile], keys: Mapping[str, Key], numbers: Mapping[str, str]
) -> dict[tuple[str, _Piece], tuple[StateFile, str]]:
    """With the file that has each, and its name there."""
    own = {(key.parameter, numbers[name]): key.box for name, key in keys.items()}
    pieces = {}
    for file in files:
        header = file.header
        for name in file.elements:
            key = Key(name)
            box = key.box if key.shard is None else own.get((key.parameter, key.shard))
            if box is None:
                raise _mismatch(f'the state has the tensor "{name}", which this rank lacks')
            piece = _Piece(
                box, header.rank, header.ranks, header.generation, header.flags, file.usual_factors[name]
            )
            pieces[key.parameter, piece] = file, name
    return pieces


def _sources_in(holdings: Sequence[_Holding]) -> dict[str, dict[_Piece, int]]:
    """For each parameter its pieces, with one rank that has each. It raises unless they are all there."""
    saved: dict[str, dict[_Piece, int]] = collections.defaultdict(dict)
    for rank, holding in enumerate(holdings):
        for parameter, piece in holding.pieces:
            saved[parameter].setdefault(piece, rank)
    needed = {parameter for holding in holdings for parameter in holding.needs}
    if not saved:
        raise _mismatch("no rank was given a state")
    for parameter in sorted(needed - saved.keys()):
        raise _mismatch(f'the states have no tensor "{parameter}"')
    for parameter in sorted(saved.keys() - needed):
        raise _mismatch(f'the states have a tensor "{parameter}" that this job lacks')
    for parameter, pieces in saved.items():
        if len({(piece.generation, piece.replicas) for piece in pieces}) > 1:
            raise _mismatch(f'the states of "{parameter}" are not all of one step and one mesh')
        boxes = {piece.box for piece in pieces}
        is_covered = sum(math.prod(sizes_of(box)) for box in boxes) == math.prod(Key(parameter).shape)
        if not is_covered or len(pieces) != len(boxes) * next(iter(pieces)).replicas:
            raise _mismatch(f'the states of some ranks are missing: they lack a part of "{parameter}"')
    return saved


def _all_have_their_files(holdings: Sequence[_Holding], team: Team) -> bool:
    """Whether the replicas of each shard have, between them, all files with just their tensors."""
    for shard in range(team.shards):
        files = set().union(*(holding.own_files for holding in holdings[shard :: team.shards]))
        if not files or any(replicas != len(files) for _, replicas, _ in files):
            return False
    return True


def _require_boxes(holdings: Sequence[_Holding]) -> None:
    """A shard that is every second block of its parameter, say, is not the box that its name says."""
    saved, needed = collections.defaultdict(set), collections.defaultdict(set)
    for holding in holdings:
        for parameter, piece in holding.pieces:
            saved[parameter].add(piece.box)
        for parameter, box in holding.needs.items():
            needed[parameter].add(box)
    for parameter, boxes in [*saved.items(), *needed.items()]:
        if not tile(frozenset(boxes), Key(parameter).shape):
            raise _mismatch(f'the shards of "{parameter}" are interleaved, so its state needs the same mesh')


def _mismatch(text: str) -> gradwire.Error:
    return gradwire.Error(text, gradwire.ErrorCode.MISMATCH)
