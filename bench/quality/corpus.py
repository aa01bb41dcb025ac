#!/usr/bin/env python3
"""Makes a text corpus of Python source, and saves its tokens.

By default pip downloads the wheels that corpus-wheels.txt pins, so every machine gets the same tokens.
"""

import argparse
import hashlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from zipfile import ZipFile

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

DEFAULT_PATH = Path(__file__).resolve().parents[2] / "build" / "corpus.npz"
WHEELS = Path(__file__).resolve().with_name("corpus-wheels.txt")
DOWNLOAD_SECONDS = 900
VOCABULARY = 4096
END_OF_FILE = "<|end of file|>"
LARGEST_FILE_BYTES = 200_000  # Larger files are mostly generated tables.
HELD_OUT_EVERY = 20
FILES_FOR_BPE = 1500
FILES_PER_BATCH = 512


@dataclass(frozen=True)
class Corpus:
    """`tokenizer` is JSON, and `packages` names the top folder of each file of `train`."""

    train: NDArray[np.uint16]
    held_out: NDArray[np.uint16]
    tokenizer: str
    packages: list[str]

    def files(self, count: int) -> list[tuple[str, str]]:
        """Returns the package and the text of the first files, for a model with a tokenizer of its own."""
        tokenizer = Tokenizer.from_str(self.tokenizer)
        ends = np.flatnonzero(self.train == tokenizer.token_to_id(END_OF_FILE))[:count]
        texts = tokenizer.decode_batch([part.tolist() for part in np.split(self.train, ends + 1)[:-1]])
        return list(zip(self.packages[: len(texts)], texts, strict=True))

    def describe(self) -> dict[str, int | str]:
        digest = hashlib.sha256(self.train.tobytes() + self.held_out.tobytes()).hexdigest()[:16]
        return {"train_tokens": len(self.train), "held_out_tokens": len(self.held_out), "sha256": digest}


def unpack_wheels(requirements: Path, folder: Path) -> Path:
    """Takes the wheels that suit every platform, since the others' sources may differ."""
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    options = ["--platform=any", "--python-version=3.12", f"--requirement={requirements}", f"--dest={folder}"]
    try:
        subprocess.run(download + options, check=True, timeout=DOWNLOAD_SECONDS)
    except subprocess.SubprocessError as error:
        raise ValueError(f"pip did not fetch what {requirements} pins; --sources takes folders") from error
    for wheel in sorted(folder.glob("*.whl")):
        with ZipFile(wheel) as archive:
            archive.extractall(folder, [name for name in archive.namelist() if name.endswith(".py")])
    return folder


def choose_files(folders: list[Path], budget_bytes: int) -> list[Path]:
    """Picks files from all over the folders, shuffled by a hash of their relative paths."""
    names = {path: path.relative_to(folder) for folder in folders for path in folder.rglob("*.py")}
    chosen = []
    for path in sorted(names, key=lambda path: (hashlib.sha256(bytes(names[path])).digest(), path)):
        if budget_bytes <= 0:
            break
        if path.is_file() and 0 < (size := path.stat().st_size) <= LARGEST_FILE_BYTES:
            chosen.append(path)
            budget_bytes -= size
    return chosen


def read_texts(files: list[Path]) -> dict[Path, str]:
    """Returns each distinct text once, so that no held-out file has a copy among the others."""
    with ThreadPoolExecutor() as pool:
        paths = dict(zip(pool.map(Path.read_bytes, files), files, strict=True))
    return {path: content.decode(errors="replace") for content, path in paths.items()}


def package_of(path: Path, folders: list[Path]) -> str:
    return next(path.relative_to(folder).parts[0] for folder in folders if path.is_relative_to(folder))


def train_tokenizer(texts: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=[END_OF_FILE],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def tokenize(tokenizer: Tokenizer, texts: list[str]) -> NDArray[np.uint16]:
    pieces = []
    for start in range(0, len(texts), FILES_PER_BATCH):
        batch = [text + END_OF_FILE for text in texts[start : start + FILES_PER_BATCH]]
        pieces += [np.array(encoding.ids, np.uint16) for encoding in tokenizer.encode_batch_fast(batch)]
    return np.concatenate(pieces)


def build(folders: list[Path], megabytes: float) -> Corpus:
    by_path = read_texts(choose_files(folders, round(megabytes * 1e6)))
    texts = list(by_path.values())
    print(f"corpus: {len(texts)} files, {sum(map(len, texts)) / 1e6:.1f} MB", file=sys.stderr, flush=True)
    if len(texts) < HELD_OUT_EVERY:
        where = ", ".join(map(str, folders))
        raise ValueError(
            f"a corpus needs {HELD_OUT_EVERY} Python files or more; got {len(texts)} from {where}"
        )
    paths = [path for index, path in enumerate(by_path) if index % HELD_OUT_EVERY]
    train, packages = [by_path[path] for path in paths], [package_of(path, folders) for path in paths]
    tokenizer = train_tokenizer(train[:FILES_FOR_BPE])
    held_out = tokenize(tokenizer, texts[::HELD_OUT_EVERY])
    return Corpus(tokenize(tokenizer, train), held_out, tokenizer.to_str(), packages)


def save(corpus: Corpus, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile(dir=path.parent, delete=False) as partial:
        np.savez_compressed(partial, **asdict(corpus))
    Path(partial.name).replace(path)


def load(path: Path) -> Corpus:
    if not path.exists():
        raise ValueError(f"there is no corpus at {path}; bench/quality/corpus.py makes one")
    with np.load(path) as arrays:
        if "tokenizer" not in arrays:
            raise ValueError(f"the corpus at {path} has no tokenizer; bench/quality/corpus.py makes it anew")
        return Corpus(
            arrays["train"], arrays["held_out"], str(arrays["tokenizer"]), arrays["packages"].tolist()
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=DEFAULT_PATH, help="(build/corpus.npz)")
    add("--sources", type=Path, nargs="+", help="folders to read in place of the wheels")
    add("--megabytes", type=float, default=70, help="of text, at most (70)")
    args = parser.parse_args()
    try:
        with TemporaryDirectory() as scratch:
            corpus = build(args.sources or [unpack_wheels(WHEELS, Path(scratch))], args.megabytes)
        save(corpus, args.out)
    except (OSError, ValueError) as error:
        sys.exit(f"{parser.prog}: {error}")
    print(corpus.describe())


if __name__ == "__main__":
    main()
