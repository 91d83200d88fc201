"""The tensors that one step passes to the next. The runtime carries those whose names start with `kv_cache_`."""

from collections.abc import Callable
from dataclasses import dataclass, field

from mobilize.export.architecture.shape import Attention, Block, Shape, ShortConv
from mobilize.export.litert.graph import Dims, Graph, Tensor, Types
from mobilize.export.model.cache import Cache
from mobilize.export.model.filters import FilterInputs
from mobilize.export.model.forms import Form
from mobilize.export.model.positions import NewTokens, Ring


@dataclass(frozen=True)
class Carried:
    """The latest value of each such tensor, as one graph or one of its branches sees it."""

    g: Graph
    written: dict[str, Tensor] = field(default_factory=dict)
    outer: "Carried | None" = None

    def read(self, name: str, dims: Dims, dtype: str = "float32") -> Tensor:
        """The first read of a tensor makes it an input of the signature."""
        if name not in self.g.outermost.inputs:
            self.g.outermost.input(name, dims, dtype)
        return self[name]

    def __getitem__(self, name: str) -> Tensor:
        return self.written.get(name) or self.g.take(self.outer[name] if self.outer else self.g.inputs[name])

    def __setitem__(self, name: str, value: Tensor) -> None:
        self.written[name] = value

    @property
    def types(self) -> dict[str, tuple[Dims, str]]:
        inputs = self.g.outermost.inputs
        return {name: (x.shape, x.dtype) for name, x in inputs.items() if name.startswith("kv_cache_")}

    def branch(self, name: str, condition: Tensor, *writers: Callable[["Carried"], object]) -> None:
        """Run the first writer's operators if `condition` is 1, and otherwise those of the second, if there is one."""
        sides = [Carried(g, outer=self) for g in self.g.branches(name)]
        for write, side in zip(writers, sides, strict=False):
            write(side)
        changed = [name for name in self.types if any(name in side.written for side in sides)]
        graphs = (side.g.returns(*side._outputs(changed).values()) for side in sides)
        self.written.update(zip(changed, self.g.branch(condition, *graphs), strict=True))

    def publish(self, **outputs: Tensor) -> None:
        """End the signature. It returns the new state and `outputs`."""
        self.g.publish(self._outputs(list(self.types)) | outputs)

    def _outputs(self, names: list[str]) -> dict[str, Tensor]:
        return {name: self.written.get(name) or self[name].untouched() for name in names}


class State:
    """The layers' part of what is carried, for one step's tokens."""

    def __init__(self, shape: Shape, form: Form, new: NewTokens, carried: Carried) -> None:
        self.carried, self._form, self._new = carried, form, new
        self.lost: Tensor | None = None  # 1 where the state is known to be wrong for this step, and otherwise 0
        self.rings = {
            mixer.window: Ring(**vars(new), window=mixer.window, size=size, context=form.context)
            for mixer in shape.stateful
            if mixer.window and (size := form.ring_size(mixer))
        }
        self.attention = {
            spec: form.attention(spec, self.rings[spec.window] if spec.window and form.ring_size(spec) else new)
            for spec in dict.fromkeys(shape.attentions)
        }
        self._filters = {
            (conv.window, conv.channels): form.filter_inputs(self.rings[conv.window], conv.channels)
            for conv in shape.stateful
            if isinstance(conv, ShortConv)
        }
        self._names: dict[Block | ShortConv, list[str]] = {}
        for block in shape.blocks:
            if isinstance(mixer := block.mixer, Attention):
                self._declare(block, block.layer, "kvc", self.attention[mixer].cache_types())
            elif isinstance(mixer, ShortConv):
                self._declare(mixer, block.layer, self._filter(mixer).kinds, self._filter(mixer).types())

    def _declare(self, owner: Block | ShortConv, layer: int, kinds: str, types: Types) -> None:
        self._names[owner] = names = [f"kv_cache_{kind}_{layer}" for kind in kinds[: len(types)]]
        for name, type in zip(names, types, strict=True):
            self.carried.read(name, *type)

    def _filter(self, conv: ShortConv) -> FilterInputs:
        return self._filters[conv.window, conv.channels]

    def check_rings(self) -> None:
        """Set `lost`, and record how far this step writes."""
        if wrapping := [ring for ring in self.rings.values() if ring.wraps]:
            self.lost, records = self._form.guard_rings(wrapping, self._new, self.carried.read)
            self.carried.written.update(records)

    def cache(self, owner: Block | ShortConv) -> Cache:
        return [self.carried[name] for name in self._names[owner]]

    def _keep(self, owner: Block | ShortConv, cache: Cache) -> Cache:
        self.carried.written.update(zip(self._names[owner], cache, strict=True))
        return cache

    def store(self, k: Tensor, v: Tensor, block: Block) -> Cache:
        assert isinstance(block.mixer, Attention)
        return self._keep(block, self.attention[block.mixer].store(self.cache(block), k, v))

    def filter_inputs(self, x: Tensor, conv: ShortConv) -> list[Tensor]:
        """Store a convolution's new inputs. Returns them, then the inputs one position earlier, and so on."""
        inputs = self._filter(conv)
        return [x, *inputs.earlier(self._keep(conv, inputs.store(self.cache(conv), x)))]

    def fetch(self, distance: Tensor) -> None:
        """Fill the step's one slot, in every layer, from the slot `distance` further on in the same tile."""
        for owner in self._names:
            if isinstance(owner, ShortConv):
                self._keep(owner, self._filter(owner).fetch(self.cache(owner), distance))
            elif isinstance(owner.mixer, Attention):
                self._keep(owner, self.attention[owner.mixer].fetch(self.cache(owner), distance))
