"""The rig as pytest fixtures. Ask for bundles as session fixtures: inside the rig there is no way to the hub."""

import pytest

from tests.rig.image import RigUnavailableError, system_image
from tests.rig.opencl.image import opencl_image
from tests.rig.phones import Rig
from tests.support.needs import unavailable


@pytest.fixture(scope="session")
def rig_image(private_cache):
    try:
        return system_image()
    except RigUnavailableError as error:
        unavailable(str(error))


@pytest.fixture
def rig(rig_image, tmp_path_factory):
    with Rig(rig_image, tmp_path_factory.mktemp("rig"), "adb") as opened:
        yield opened


@pytest.fixture(scope="session")
def opencl(rig_image):
    """For `rig.phone(opencl=opencl)`, which has a GPU. Ask for it before `rig`."""
    try:
        return opencl_image()
    except RigUnavailableError as error:
        unavailable(str(error))


@pytest.fixture(params=["adb", "adb-shell"])
def any_rig(request, rig_image, tmp_path_factory):
    """The rig, once with the adb program and once without."""
    with Rig(rig_image, tmp_path_factory.mktemp("rig"), request.param) as opened:
        yield opened
