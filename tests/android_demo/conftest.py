import os
import shutil
from unittest import mock

import pytest

from mobilize.files import cache_dir
from tests.android_demo.tools import app_tools, without_sdk
from tests.rig.fixtures import any_rig, rig, rig_image  # noqa: F401
from tests.rig.image import RigUnavailableError
from tests.support.needs import unavailable


@pytest.fixture(scope="session")
def tools(private_cache):
    try:
        folder = app_tools()
    except RigUnavailableError as error:
        unavailable(str(error))
    shutil.copytree(folder / "cache/android", cache_dir("android"), dirs_exist_ok=True)
    return folder


@pytest.fixture(scope="module", autouse=True)
def debian(tools, tmp_path_factory):
    """Debian's tools, and neither the SDK, the debug key nor the phone of whoever runs the tests."""
    home = tmp_path_factory.mktemp("home")
    with mock.patch.dict(os.environ, without_sdk(home, tools), ANDROID_USER_HOME=str(home), MOBILIZE_ADB="none"):
        for name in ("ANDROID_SERIAL", "MOBILIZE_KEYSTORE_PASSWORD", "MOBILIZE_KEY_PASSWORD"):
            os.environ.pop(name, None)
        yield home
