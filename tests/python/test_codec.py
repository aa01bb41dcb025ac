"""gradwire.Codec against NumPy."""

import copy
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gradwire
from gradwire import Codec, Error, ErrorCode, TensorSpec, _abi

SPECS = [TensorSpec("weight", 20_000), TensorSpec("half", 5_000, "float16"), TensorSpec("bias", 7)]


def gradients(seed):
    random = np.random.default_rng(seed)
    return [random.standard_normal(spec.elements).astype(spec.dtype) for spec in SPECS]


@pytest.mark.parametrize(
    "options", [{}, {"bits": 0.25, "rounding": "toward-zero", "decay": 0.9}, {"decay": 0}]
)
def test_what_three_ranks_put_in_is_delivered_owed_or_dropped(options):
    codecs = [Codec(SPECS, track_dropped=True, **options) for _ in range(3)]
    given = [np.zeros(spec.elements) for spec in SPECS]
    for step in range(5):
        inputs = [gradients([step, rank]) for rank in range(3)]
        messages = np.concatenate([codec.encode(each) for codec, each in zip(codecs, inputs, strict=True)])
        for index, mean in enumerate(codecs[0].decode(messages, scale=1 / 3)):
            given[index] += sum(each[index].astype(float) for each in inputs) - 3 * mean
    for spec, undelivered in zip(SPECS, given, strict=True):
        kept = sum(codec.residual(spec.name) + codec.dropped(spec.name) for codec in codecs)
        np.testing.assert_allclose(kept, undelivered, atol=1e-4)
    stats = codecs[0].stats()
    owed = np.concatenate([codecs[0].residual(spec.name) for spec in SPECS])
    assert stats.steps == 5
    assert stats.residual_norm == pytest.approx(np.linalg.norm(owed), rel=1e-4)
    assert (stats.dropped_norm > 0) == ("decay" in options)
    assert codecs[0].message_bytes < 25_007 * options.get("bits", 1) / 8 + 2048


@pytest.mark.parametrize(("rounding", "to_level"), [("nearest", np.round), ("toward-zero", np.trunc)])
def test_a_fixed_step_rounds_as_numpy_does(rounding, to_level):
    values = gradients(0)[0]
    codec = Codec(SPECS[:1], bits=32, step_size=0.5, rounding=rounding)
    np.testing.assert_array_equal(codec.decode(codec.encode([values]))[0], to_level(values * 2) / 2)


def test_outputs_that_are_given_are_filled_in_place():
    message = Codec(SPECS).encode(gradients(0))
    codec, target, results = Codec(SPECS), np.zeros_like(message), gradients(1)
    assert codec.encode(gradients(0), target) is target
    np.testing.assert_array_equal(target, message)
    codec.decode(target, results)
    for result, wanted in zip(results, codec.decode(message), strict=True):
        np.testing.assert_array_equal(result, wanted.astype(result.dtype))


def test_memory_that_is_written_may_not_be_used_twice():
    codec, memory = Codec([TensorSpec("a", 2000), TensorSpec("b", 2000)]), np.ones(4000, np.float32)
    inside = memory[2000:].view(np.uint8)[: codec.message_bytes]
    with pytest.raises(Error, match="gradient 1 and a message overlap"):
        codec.encode(np.split(memory, 2), inside)
    message = codec.encode([memory[:2000]] * 2)
    with pytest.raises(Error, match="result 1 and a message overlap"):
        codec.decode(inside, np.split(memory, 2))
    with pytest.raises(Error, match="results 0 and 1 overlap"):
        codec.decode(message, [memory[1999:-1], memory[:2000]])
    assert (memory == 1).all()
    codec.decode(message, np.split(memory, 2))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"bits": 0}, "bits"),
        ({"bits": 9}, "bits"),
        ({"step_size": 0}, "step_size"),
        ({"decay": 2}, "decay"),
        ({"rounding": "up"}, "nearest, toward-zero, not 'up'"),
        ({"threads": 2**32 + 1}, "threads is out of range"),
        ({"device": "cuda"}, 'must be "cpu" or'),
        ({"tensors": [TensorSpec("a\0b", 1)]}, "null character"),
        ({"tensors": [TensorSpec("\udcff", 1)]}, "UTF-8"),
        ({"tensors": [TensorSpec(b"a", 1)]}, "must be text"),
        ({"tensors": [TensorSpec("a", 2**64 + 1)]}, "out of range"),
        ({"tensors": [TensorSpec("a", 1, "float64")]}, "float64"),
        ({"tensors": [TensorSpec("twin", 1)] * 2}, "twin"),
    ],
)
def test_a_bad_setting_is_named(arguments, cause):
    with pytest.raises(Error, match=cause) as raised:
        Codec(**{"tensors": SPECS, **arguments})
    assert raised.value.code == ErrorCode.INVALID_ARGUMENT


def test_a_codec_may_have_no_tensors():
    codec = Codec([])
    assert codec.decode(codec.encode([])) == []


def test_an_error_keeps_its_code_between_processes():
    with pytest.raises(Error, match="cuda:999") as raised:
        Codec(SPECS, "cuda:999")
    assert pickle.loads(pickle.dumps(raised.value)).code == ErrorCode.UNAVAILABLE


def test_pickles_name_no_private_module():
    for record in (SPECS[0], Codec(SPECS).stats(), gradwire.Nd4jOptions(), Error("why", ErrorCode.IO)):
        assert b"gradwire._" not in pickle.dumps(record)
    assert pickle.loads(pickle.dumps(SPECS)) == SPECS


def test_a_codec_has_one_owner_and_one_end():
    with Codec(SPECS) as codec, pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(codec)
    codec.close()
    with pytest.raises(Error, match="closed"):
        codec.encode(gradients(0))


def test_the_package_imports_without_pytorch_and_names_a_missing_library(tmp_path):
    script = "import sys, gradwire; assert 'torch' not in sys.modules; gradwire.version()"
    environment = {**os.environ, "GRADWIRE_LIBRARY": str(tmp_path / "absent.so")}
    run = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=60
    )
    assert re.search(r"Error: cannot load gradwire's library: .*absent\.so", run.stderr)
    assert re.fullmatch(r"\d+\.\d+\.\d+", gradwire.version())


def test_the_bindings_follow_the_header():
    folder = Path(__file__).parents[2] / "include/gradwire"
    header = (folder / "gradwire.h").read_text() + (folder / "detail.h").read_text()
    header = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    declared = {
        name: 0 if arguments == "void" else arguments.count(",") + 1
        for name, arguments in re.findall(r"\bgradwire_(\w+)\(([^)]*)\);", header)
    }
    assert declared == {name: len(types) - 1 for name, types in _abi.FUNCTIONS.items()}
    structs = re.findall(r"typedef struct gradwire_(\w+) \{\s*uint64_t size;(.*?)\}", header, re.DOTALL)
    assert len(structs) == len(_abi.Sized.__subclasses__())
    for name, body in structs:
        fields = [re.search(r"\(\*(\w+)\)|(\w+)$", field.strip()) for field in body.split(";")[:-1]]
        twin = getattr(_abi, "".join(word.capitalize() for word in name.split("_")))
        assert [field[1] or field[2] for field in fields] == [field for field, _ in twin._fields_]
