import shutil

import pytest
from tools import BUILD, CMAKE, ROOT, run


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """This build, installed and then moved to a path with a space."""
    folder = tmp_path_factory.mktemp("install")
    run(CMAKE, "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "my prefix")


@pytest.fixture
def user(tmp_path):
    """A folder outside the checkout, with the clients' sources and the projects that build them."""
    folder = tmp_path / "my project"
    for source in ("install", "compatibility"):
        shutil.copytree(ROOT / "tests" / source, folder, dirs_exist_ok=True)
    (folder / "CMakeLists.txt").unlink()
    return folder
