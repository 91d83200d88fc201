"""The tensors that one step passes to the next. The runtime carries those whose names start with `kv_cache_`."""

from mobilize.export.architecture.shape import Attention, Block, Shape, ShortConv
from mobilize.export.litert.graph import Tensor
from mobilize.export.model.cache import DTYPES, Cache
from mobilize.export.model.forms import Form
from mobilize.export.model.positions import NewTokens, Ring, rewound_too_far


class State:
    """Declares each layer's state as inputs of the graph, and keeps the latest value of each in `tensors`."""

    def __init__(self, shape: Shape, form: Form, new: NewTokens) -> None:
        self.tensors: dict[str, Tensor] = {}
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
        self._caches: dict[Block, list[str]] = {}
        self._filters: dict[ShortConv, str] = {}
        g = new.ids.graph
        for block in shape.blocks:
            if isinstance(mixer := block.mixer, Attention):
                types = self.attention[mixer].cache_types()
                self._caches[block] = names = [f"kv_cache_{kind}_{block.layer}" for kind in "kvc"[: len(types)]]
                self.tensors |= {name: g.input(name, *type) for name, type in zip(names, types, strict=True)}
            elif isinstance(mixer, ShortConv):
                self._filters[mixer] = name = f"kv_cache_c_{block.layer}"
                dims = (1, 1, self.rings[mixer.window].size, mixer.channels)
                self.tensors[name] = g.input(name, dims, DTYPES[form.filter_precision])
        if wrapping := [ring for ring in self.rings.values() if ring.wraps]:
            names = [f"kv_cache_{kind}_{shape.layers}" for kind in "kv"]  # as if there were one more layer
            self.lost, record = rewound_too_far(wrapping, [g.input(name, (1, 1, 1, 1)) for name in names])
            self.tensors.update(zip(names, record, strict=True))

    def lose_if(self, condition: Tensor) -> None:
        """Make the step fail, in place of giving logits, if `condition` is 1."""
        self.lost = condition if self.lost is None else condition.maximum(self.lost)

    def store(self, k: Tensor, v: Tensor, block: Block) -> Cache:
        assert isinstance(block.mixer, Attention)
        names = self._caches[block]
        cache = self.attention[block.mixer].store([self.tensors[name] for name in names], k, v)
        self.tensors.update(zip(names, cache, strict=True))
        return cache

    def filter_inputs(self, x: Tensor, conv: ShortConv) -> list[Tensor]:
        """Store a convolution's new inputs. Returns them, then the inputs one position earlier, and so on."""
        name = self._filters[conv]
        ring = self.rings[conv.window]
        self.tensors[name] = stored = ring.write(self.tensors[name], x.cast(self.tensors[name].dtype), 2)
        return [x, *(ring.earlier(stored, lag) for lag in range(1, conv.window))]
