"""Moving matrices from int4 to int8 within a size."""

from hypothesis import given
from hypothesis import strategies as st

from mobilize.export.architecture.families import read_shape
from mobilize.export.weights.budget import upgrades, weight_bytes
from mobilize.export.weights.recipe import load_recipe
from tests.support.checkpoints import TINY

SHAPE = read_shape(TINY | {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4}, "tiny")
FORMATS = load_recipe("int4").plan(SHAPE)
LAYERS = [name for name, format in FORMATS.items() if format == "int4"]


def growth(moved):
    return weight_bytes(SHAPE, FORMATS | moved) - weight_bytes(SHAPE, FORMATS)


@given(st.lists(st.floats(-6, 6), min_size=len(LAYERS), max_size=len(LAYERS)), st.integers(0, 400_000))
def test_upgrades_fit_and_leave_no_room_for_another(powers, spare):
    moved = upgrades(SHAPE, FORMATS, {name: 2**power for name, power in zip(LAYERS, powers, strict=True)}, spare)
    assert growth(moved) <= spare
    assert all(growth(moved | {name: "int8"}) > spare for name in LAYERS if name not in moved)


def test_the_most_kld_for_each_byte_goes_first():
    costs = {name: growth({name: "int8"}) for name in LAYERS}
    smallest, largest = min(costs, key=costs.get), max(costs, key=costs.get)
    spare = costs[largest]
    costs[smallest] *= 1.1
    assert costs[smallest] < costs[largest]
    moved = upgrades(SHAPE, FORMATS, costs, spare)
    assert smallest in moved
    assert largest not in moved
