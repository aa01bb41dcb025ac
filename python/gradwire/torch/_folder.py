"""A checkpoint's folder to which each rank adds its file by itself, as frameworks save.

A framework may save on one rank, or on a signal that ranks get at different times, so a collective save could
hang. The files are those of `Sharer.save`, with a random number of 0 in their names. A name counts all ranks
of the model, also where the file's header counts only the replicas of one shard.
"""

import contextlib
import os
import posixpath
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from gradwire.torch._handle import Handle
from gradwire.torch._state_file import header_of
from gradwire.torch._team import Team

_NAME = re.compile(r"sharer-(\d+)-([0-9a-f]{16})-rank(\d+)of(\d+)\.(gwc|pending)")


class File(NamedTuple):
    generation: int
    random: int
    rank: int
    ranks: int

    @property
    def save(self) -> tuple[int, int, int]:
        """What the files of one save have in common."""
        return self.generation, self.random, self.ranks

    @property
    def name(self) -> str:
        return f"sharer-{self.generation:06d}-{self.random:016x}-rank{self.rank}of{self.ranks}.gwc"


States = dict[File, torch.Tensor]


class IncompleteError(Exception):
    """The folder does not have the state of every rank. The text completes a sentence about it."""


def states_of(handle: Handle) -> States:
    """Local. This rank's."""
    state = handle._state()
    header = header_of(state.numpy())
    assert header is not None
    return {File(header.generation, 0, handle._team.rank, handle._team.size): state}


class Folder:
    """A text may be any URL that fsspec serves, as the path of a Lightning checkpoint may."""

    def __init__(self, path: Path | str) -> None:
        self.path = path
        place: tuple[Any, str] = (
            (LocalFileSystem(), str(path.absolute())) if isinstance(path, Path) else url_to_fs(path)
        )
        self._files, self._root = place

    def write(self, states: States) -> None:
        """Local. It also removes the files of the save whose weights are being replaced."""
        self._files.makedirs(self._root, exist_ok=True)
        for file, state in states.items():
            partial = posixpath.join(self._root, f".rank{file.rank}.partial")
            with self._files.open(partial, "wb") as output:
                output.write(state.numpy().data)
                if isinstance(self._files, LocalFileSystem):
                    output.flush()
                    os.fsync(output.fileno())
            self._files.mv(partial, posixpath.join(self._root, file.name))
            for path, other in self._listed().items():
                if other.save != file.save:
                    with contextlib.suppress(FileNotFoundError):
                        self._files.rm_file(path)

    def remove(self) -> None:
        """Local. Other ranks may be at it too."""
        with contextlib.suppress(FileNotFoundError):
            for path in self._files.ls(self._root, detail=False):
                with contextlib.suppress(FileNotFoundError):
                    self._files.rm_file(path)
            if self._files.exists(self._root):
                self._files.rmdir(self._root)

    def is_the_librarys(self, team: Team) -> bool:
        """Collective. Whether `Sharer.save` wrote it."""
        randoms = [each for seen in team.gather([file.random for file in self._seen()]) for each in seen]
        return bool(randoms) and all(randoms)

    def read(self, team: Team, generation: int | None = None) -> States:
        """Collective. This rank's share of the newest whole save. Each file needs only one rank that sees it.

        With a `generation`, only that one counts. All ranks raise IncompleteError alike. It takes no lock, so
        several jobs may start from one checkpoint.
        """
        seen = team.gather(self._seen())
        saves: dict[tuple[int, int, int], list[File]] = {}
        for file in sorted(set().union(*seen)):
            if not file.random and generation in (None, file.generation):
                saves.setdefault(file.save, []).append(file)
        if not saves:
            raise IncompleteError("holds no state of gradwire's")
        whole = [save for save in saves.values() if len(save) == save[0].ranks]
        if not whole:
            newest = saves[max(saves)]
            raise IncompleteError(
                f"holds gradwire's state of only {len(newest)} of {newest[0].ranks} ranks, since not all of "
                "them saved it at the same step, as when only the main process does"
            )
        share = [file for file in whole[-1] if _reader_of(file, seen) == team.rank]
        return team.together(lambda: {file: self._contents(file) for file in share})

    def _contents(self, file: File) -> torch.Tensor:
        data = self._files.cat_file(posixpath.join(self._root, file.name))
        return torch.from_numpy(np.frombuffer(bytearray(data), np.uint8))

    def _seen(self) -> set[File]:
        return set(self._listed().values())

    def _listed(self) -> dict[str, File]:
        self._files.invalidate_cache(self._root)
        paths = self._files.ls(self._root, detail=False) if self._files.exists(self._root) else ()
        matches = {path: _NAME.fullmatch(posixpath.basename(path)) for path in paths}
        return {
            path: File(int(m[1]), int(m[2], 16), int(m[3]), int(m[4])) for path, m in matches.items() if m
        }


def _reader_of(file: File, seen: list[set[File]]) -> int:
    """The file's owner if it can, and else the next rank that sees it."""
    ranks = ((file.rank + distance) % len(seen) for distance in range(len(seen)))
    return next(rank for rank in ranks if file in seen[rank])
