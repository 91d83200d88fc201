import functools
import os

import pytest
from hypothesis import settings

from mobilize.export import export, preparation
from mobilize.export.bundle import checks
from mobilize.export.child import in_child
from tests.support.checkpoints import tiny_checkpoint, write_json
from tests.support.children import without_a_child
from tests.support.vulkan import software_vulkan

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # the workers use every core, so a second thread would only spin
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the weight caches of test bundles out of the user's cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        if "MOBILIZE_CACHE" not in os.environ:
            patch.setenv("MOBILIZE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_exports():
    """Two new processes that import transformers take most of a tiny export's time. Commands still start them."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (preparation, checks):
            patch.setattr(module, "in_child", without_a_child)
        yield


@pytest.fixture
def real_children(monkeypatch):
    for module in (preparation, checks):
        monkeypatch.setattr(module, "in_child", in_child)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a two-layer Llama with random weights and a ChatML template. Don't change it."""
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny") / "tiny")


@pytest.fixture(scope="session")
def tiny_bundle(tiny_model):
    return export(tiny_model, output=tiny_model.parent / "tiny.litertlm", ctx="1k").path


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """Bundles, by cap and backend, of a model that never ends a reply and writes no half characters."""
    folder = tiny_checkpoint(tmp_path_factory.mktemp("talker"))
    write_json(folder / "generation_config.json", {"suppress_tokens": list(range(260))})

    @functools.cache
    def bundle(cap, backend="cpu"):
        return export(folder, output=folder / f"{cap}-{backend}.litertlm", ctx=cap, backend=backend, verify=False).path

    return bundle


@pytest.fixture(scope="session")
def actor(tmp_path_factory):
    """A bundle that knows the chats in tests/support/actor.py."""
    from tests.support.actor import actor_bundle

    return actor_bundle(tmp_path_factory.mktemp("actor"))


@pytest.fixture(scope="session")
def smol_bundle(tmp_path_factory):
    """The real SmolLM2-135M-Instruct, as int8 with an 8k cap."""
    return export(SMOL, output=tmp_path_factory.mktemp("smol") / "smol.litertlm").path


@pytest.fixture(scope="session")
def trained_model(tmp_path_factory):
    """The folder of a tiny MiniCPM5 that knows the chats in tests/support/training.py."""
    from tests.support.training import trained_minicpm5

    return trained_minicpm5(tmp_path_factory.mktemp("trained") / "trained")


@pytest.fixture(scope="session")
def trained_bundle(trained_model):
    return export(trained_model, output=trained_model.parent, ctx="1k").path


@pytest.fixture(scope="session")
def vulkan(tmp_path_factory):
    """Environment variables under which a new process can use the runtime's GPU backend."""
    return software_vulkan(tmp_path_factory.mktemp("xdg"))
