"""`gradwire replay`: the files that it reads and writes."""

import io
import os

import numpy as np
import pytest

# With one rank, the dense exchange gives back what was read.
COPY = ("--exchange", "dense", "--device", "cpu")
ARRAY = np.arange(6, dtype=np.float32).reshape(2, 3)


def saved(*arrays, save=np.save):
    file = io.BytesIO()
    for array in arrays:
        save(file, array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("dtype", "order", "version"),
    [("<f2", "C", 1), (">f2", "F", 2), ("<f4", "F", 3), (">f4", "C", 2), ("<f8", "F", 1), (">f8", "C", 3)],
)
def test_what_numpy_writes_is_read(gradwire, dtype, order, version):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    noise = np.random.default_rng(1).standard_normal(3 * 40_001)
    values = np.concatenate([halves[np.isfinite(halves)], noise])[: noise.size]
    array = values.reshape(3, -1).astype(dtype, order=order)
    with (gradwire.folder / "in.npy").open("wb") as file:
        np.lib.format.write_array(file, array, (version, 0))

    report = gradwire.json("replay", "in.npy", "--out", "out.npy", *COPY)
    narrowed = array.astype(np.float32)
    np.testing.assert_array_equal(np.load(gradwire.folder / "out.npy"), narrowed)
    wide = array.astype(np.float64)
    assert report["error"] == pytest.approx(np.linalg.norm(narrowed - wide) / np.linalg.norm(wide))


BAD_FILES = {
    "the file is empty": b"",
    "neither a .npy file nor an ND4J stream: it starts with '1.0,2.0?'": b"1.0,2.0\xff",
    "zip archive": saved(ARRAY, save=np.savez),
    "ends inside its header": saved(ARRAY)[:40],
    "truncated: shape (2, 3) of float32 needs 24 bytes of data, and it has 23": saved(ARRAY)[:-1],
    "more than one array": saved(ARRAY, ARRAY),
    "holds int32, not float16": saved(ARRAY.astype("<i4")),
    "holds complex64": saved(ARRAY.astype(np.complex64)),
    "pickled Python objects": saved(ARRAY.astype(object)),
    "structured dtype": saved(np.zeros((2, 3), [("g", "f4")])),
    "shape (6,), and replay needs (steps, ...)": saved(ARRAY.ravel()),
    "up to 1000000 steps": saved(np.empty((10**12, 0))),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_input_is_named(gradwire, cause):
    (gradwire.folder / "in.npy").write_bytes(BAD_FILES[cause])
    message = gradwire.error("replay", "in.npy", "--out", "out.npy", "--json")
    assert "'in.npy'" in message
    assert cause in message


@pytest.mark.parametrize(
    ("args", "ranks", "cause"),
    [
        (("pipe", "--out", "x"), None, "cannot read 'pipe': it is not a regular file"),
        (("in0", "--out", "pipe"), None, "cannot write 'pipe': it is not a regular file"),
        (("in0", "--out", "."), None, "cannot write '.': it is a directory"),
        (("in0", "--out", "x", "--residual", "absent/y"), None, "cannot write 'absent/y': No such file"),
        (("in0", "--out", "x" * 300), None, "File name too long"),
        (("in0", "--out", "soft"), None, "--out 'soft' would overwrite an input"),
        (("in0", "--out", "x", "--residual", "hard"), None, "--residual 'hard' would overwrite an input"),
        (("in0", "--out", "x", "--residual", "./x"), None, "would overwrite another file of --residual"),
        (("in{rank}", "--out", "x"), 2, "--out 'x' needs {rank} in it"),
        (("in{rank}", "--out", "swapped{rank}"), 2, "rank 0: --out 'swapped{rank}' would overwrite an input"),
    ],
    ids=range(10),
)
def test_a_bad_path_is_refused_and_nothing_changes(gradwire, args, ranks, cause):
    folder = gradwire.folder
    for name in ("in0", "in1"):
        (folder / name).write_bytes(saved(ARRAY))
    os.mkfifo(folder / "pipe")
    (folder / "soft").symlink_to("in0")
    (folder / "hard").hardlink_to(folder / "in0")
    (folder / "swapped0").symlink_to("in1")
    before = {path: path.lstat().st_ino for path in folder.iterdir()}

    assert cause in gradwire.error("replay", *args, ranks=ranks)
    assert {path: path.lstat().st_ino for path in folder.iterdir()} == before
    assert (folder / "in0").read_bytes() == (folder / "in1").read_bytes() == saved(ARRAY)


def test_names_are_only_text(gradwire):
    odd = os.fsdecode(b"a b {} {0} %s $HOME \"'\xff ")
    (gradwire.folder / f"{odd}0-0").write_bytes(saved(ARRAY))
    gradwire.json("replay", odd + "{rank}-{rank}", "--out", odd + "out", *COPY)
    np.testing.assert_array_equal(np.load(gradwire.folder / f"{odd}out"), ARRAY)
    assert f"cannot read '{odd}'" in gradwire.error("replay", odd, "--out", "out")
