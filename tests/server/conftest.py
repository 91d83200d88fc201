from contextlib import ExitStack, contextmanager

import pytest
from openai import OpenAI

from mobilize.device import load
from mobilize.runtime import Engine
from mobilize.server import serve
from tests.rig.fixtures import any_rig, rig, rig_image  # noqa: F401


@contextmanager
def client_of(engine, **options):
    """The real client, which here tries nothing twice."""
    with serve(engine, port=0, **options) as url, OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def client(actor):
    with client_of(load(actor, "local")) as opened:
        yield opened


@pytest.fixture(scope="module")
def engine(actor):
    with Engine(actor) as opened:
        yield opened


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda engine, **options: stack.enter_context(client_of(engine, **options))
