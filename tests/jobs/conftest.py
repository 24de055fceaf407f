import pytest

from voxmill.jobs.ct.phantom_files import write_phantom


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    """Four synthetic cases in nnU-Net's layout."""
    directory = tmp_path_factory.mktemp("phantoms")
    for seed in range(4):
        write_phantom(directory, seed)
    return directory
