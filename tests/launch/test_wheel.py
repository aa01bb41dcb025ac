"""What launch/wheel refuses before it builds. The build itself takes too long for a test."""

import pytest
from launching import LAUNCH


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "say into which folder"),
        (["-DCMAKE_CUDA_ARCHITECTURES=90"], "say into which folder"),
        (["/dev/null/wheels"], "cannot write to /dev/null/wheels"),
    ],
    ids=["no_folder", "option_first", "unwritable"],
)
def test_a_bad_folder_is_refused(start, tmp_path, arguments, cause):
    job = start([LAUNCH / "wheel", *arguments], env={"GRADWIRE_BUILD_DIR": str(tmp_path / "build")})
    assert job.wait() == 1
    assert cause in job.stderr
    assert not (tmp_path / "build").exists()
