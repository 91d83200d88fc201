import shutil

import pytest

from tests.device.conftest import no_real_phone  # noqa: F401
from tests.release.surface import RELEASE
from tests.rig.fixtures import rig, rig_image  # noqa: F401


@pytest.fixture
def stored(tmp_path):
    """A copy of the files that the release wrote, for a test to change."""
    return shutil.copytree(RELEASE, tmp_path / "stored")
