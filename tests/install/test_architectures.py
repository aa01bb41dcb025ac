"""The GPUs that a build compiles for, given stand-ins for nvcc and nvidia-smi."""

import os

import pytest
from tools import CMAKE, ROOT, run

VERSION_12_0 = "50 52 60 70 72 75 80 86 87 89 90"
VERSION_13_0 = "75 80 86 87 88 89 90 100 110 103 120 121"


@pytest.mark.parametrize(
    ("known", "all_gpus", "present", "chosen"),
    [
        (VERSION_12_0, "ON", "8.0", "75-real;80-real;90"),
        (VERSION_13_0, "ON", "", "75-real;80-real;90-real;100-real;110-real;120-real;121"),
        (VERSION_13_0, "OFF", "9.0 8.6 9.0", "86;90"),
        (VERSION_13_0, "OFF", "", "75-virtual"),
        (VERSION_12_0, "OFF", "12.0", "75-virtual"),
    ],
)
def test_choice(tmp_path, known, all_gpus, present, chosen):
    for name, line in [("nvcc", f"printf 'sm_%s\\n' {known}"), ("nvidia-smi", f"printf '%s\\n' {present}")]:
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    script = tmp_path / "choose.cmake"
    script.write_text(
        'cmake_minimum_required(VERSION 3.25)\ninclude("${MODULE}")\n'
        'gradwire_choose_architectures(chosen)\nmessage(STATUS "${chosen}")\n'
    )
    settings = [f"-DMODULE={ROOT}/cmake/Cuda.cmake", f"-DGRADWIRE_ALL_GPUS={all_gpus}"]
    compiler = f"-DCUDAToolkit_NVCC_EXECUTABLE={tmp_path / 'nvcc'}"
    output = run(CMAKE, *settings, compiler, "-P", script, PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert output.splitlines()[-1] == f"-- {chosen}"
