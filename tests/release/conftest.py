import shutil

import pytest

from tests.device.conftest import no_real_phone  # noqa: F401
from tests.release.surface import RELEASES
from tests.rig.fixtures import rig, rig_image  # noqa: F401


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def stored(release, tmp_path):
    """A copy of the files that a release wrote, for a test to change."""
    return shutil.copytree(release, tmp_path / "stored")
