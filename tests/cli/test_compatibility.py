"""The program and the launchers still take the flags of each release, and print its JSON keys and types."""

import json
import re
import subprocess
from pathlib import Path

import images
import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]


def released(part):
    """Each release's file has what it added to a command."""
    words = {}
    for file in sorted((ROOT / "tests/compatibility").glob("*/program.json")):
        for command, added in json.loads(file.read_text())[part].items():
            words.setdefault(command, set()).update(added.split())
    assert words
    return words


def flags_in(text):
    return set(re.findall(r"--[a-z0-9-]+", text))


def keys_in(value, path=""):
    """Such as "rows.ms:number". A null has no type to keep."""
    if isinstance(value, list):
        return set().union(*(keys_in(item, path) for item in value))
    if isinstance(value, dict):
        return set().union(*(keys_in(item, f"{path}.{key}".lstrip(".")) for key, item in value.items()))
    kind = {bool: "boolean", int: "number", float: "number", str: "text"}.get(type(value))
    return {path, f"{path}:{kind}"} if kind else {path}


@pytest.mark.parametrize(("command", "flags"), released("flags").items(), ids=released("flags"))
def test_flags(gradwire, command, flags):
    if command.startswith("launch/"):
        text = subprocess.run([ROOT / command, "--help"], capture_output=True, text=True, check=True).stdout
    else:
        text = gradwire.text(*command.split(), "--help")
    assert flags <= flags_in(text)


def test_json_keys(gradwire, tmp_path):
    """Later commands read the files of earlier ones."""
    np.save(tmp_path / "g.npy", np.random.default_rng(1).standard_normal((2, 3000), np.float32))
    images.write(tmp_path / "data", images.make_arrays())
    for command, keys in released("keys").items():
        report = gradwire.json(*command.split(), ranks=2 if command.startswith("bench exchange") else None)
        assert keys - keys_in(report) == set(), command
