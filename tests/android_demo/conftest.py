import os
import shutil
from unittest import mock

import pytest

from mobilize.android_demo.builder import signing
from mobilize.android_demo.builder.toolchain import run
from mobilize.base.files import cache_dir
from tests.android_demo.jvm import Desktop
from tests.android_demo.tools import app_tools, without_sdk
from tests.rig.fixtures import any_rig, opencl, rig, rig_image  # noqa: F401
from tests.rig.image import RigUnavailableError
from tests.support.needs import unavailable

PASSWORDS = {"MOBILIZE_KEYSTORE_PASSWORD": "open sesame $1", "MOBILIZE_KEY_PASSWORD": "another one"}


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


@pytest.fixture(scope="module")
def desktop(tools, debian, tmp_path_factory):
    return Desktop(tools, tmp_path_factory.mktemp("desktop"))


@pytest.fixture(scope="session")
def keystore(tmp_path_factory):
    """Two keys, with a password apart from the store's."""
    store = tmp_path_factory.mktemp("keys") / "my keys.jks"
    for alias in ("other", "release"):
        options = ["-keyalg", "EC", "-alias", alias, "-dname", f"CN={alias}", "-storetype", "JKS", "-keystore", store]
        passwords = ["-storepass:env", signing.STORE_PASSWORD, "-keypass:env", signing.KEY_PASSWORD]
        run("make a key", "keytool", "-genkeypair", *options, *passwords, env=PASSWORDS)
    return store
