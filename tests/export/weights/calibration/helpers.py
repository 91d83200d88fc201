"""Tiny checkpoints that are hard to round, and ways to look at what comes of them."""

from contextlib import contextmanager

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from safetensors.numpy import load_file, save_file

from mobilize.bundle.reader import read_bundle
from mobilize.export.architecture.families import read_shape
from mobilize.export.checkpoint.tensors import read_json, read_tensors
from mobilize.export.weights.calibration.model import Original
from mobilize.progress import Progress
from tests.support.checkpoints import tiny_checkpoint
from tests.support.recipes import preset_with


@contextmanager
def edited_weights(folder):
    weights = {name: values.copy() for name, values in load_file(folder / "model.safetensors").items()}
    yield weights
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def with_outliers(folder, **config):
    """As in trained models, a few channels of each norm's output are far larger than the rest."""
    with edited_weights(tiny_checkpoint(folder, dtype="F32", **config)) as weights:
        for name, values in weights.items():
            if name.endswith(("layernorm.weight", "model.norm.weight")):
                values *= 0.4
                values[5::29] *= 20
    return folder


def original(folder):
    return Original(read_shape(read_json(folder / "config.json"), "tiny"), read_tensors(folder), torch.device("cpu"))


def quick(folder, preset, tokens=3072):
    """A preset that calibrates on little text."""
    return preset_with(folder, preset, calibration_tokens=tokens)


def stored_matrices(path):
    """Each matrix in a bundle's decode graph, as its type's name and its scales."""
    bundle = read_bundle(path)
    content = bundle.read(bundle.decoder)
    model, found = schema.ModelT.InitFromPackedBuf(content), {}
    types = {number: name for name, number in vars(schema.TensorType).items() if name.isupper()}
    (graph,) = (graph for graph in model.subgraphs if graph.name == b"decode")
    for tensor in graph.tensors:
        if (tensor.name or b"").endswith(b".weight"):
            scales = tensor.quantization and tensor.quantization.scale
            if tensor.quantization and tensor.quantization.details:
                holder = graph.tensors[tensor.quantization.details.scales]
                place = model.buffers[holder.buffer]
                scales = np.frombuffer(content, np.float16, place.size // 2, place.offset).reshape(holder.shape)
            found[tensor.name.decode()] = types[tensor.type], scales
    return found


class Recorded(Progress):
    def __init__(self):
        self.done, self.totals, self.notes = {}, {}, []

    @contextmanager
    def task(self, label, total=None, unit="steps"):
        self.done[label], self.totals[label] = 0, total
        yield lambda amount: self.advance(label, amount)

    def advance(self, label, amount):
        self.done[label] += amount

    def note(self, message):
        self.notes.append(message)
