"""Faults for Inductor to make, and a QAT model of several blocks to make them in."""

import contextlib
from unittest import mock

import torch
from models import Traceable
from torch import nn
from torch._inductor import config, lowering

aten = torch.ops.aten


class Block(nn.Module):
    def __init__(self, activation, bits):
        super().__init__()
        self.norm, self.fc1, self.act = nn.LayerNorm(16), nn.Linear(16, 32), activation
        self.quant, self.weight_quant = Traceable(bits), Traceable(bits)
        self.fc2 = nn.Linear(32, 16)

    def forward(self, x):
        hidden = self.quant(self.act(self.fc1(self.norm(x))))
        return x + nn.functional.linear(hidden, self.weight_quant(self.fc2.weight), self.fc2.bias)


class Blocks(nn.Module):
    """Only the middle block has a tanh."""

    def __init__(self, bits=8):
        super().__init__()
        activations = nn.ReLU(), nn.Tanh(), nn.ReLU()
        self.blocks = nn.ModuleList(Block(each, bits) for each in activations)
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def uncached():
    """Neither cache's key has a patched table in it."""
    stack = contextlib.ExitStack()
    stack.enter_context(config.patch(fx_graph_cache=False))
    stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
    return stack


def scaled_tanh(error):
    """A pass that puts a factor behind each tanh."""

    def rewrite(graph):
        for node in graph.find_nodes(op="call_function", target=aten.tanh.default):
            with graph.inserting_after(node):
                scaled = graph.call_function(aten.mul.Tensor, (node, 1 + error))
            scaled.meta["val"] = node.meta["val"]
            node.replace_all_uses_with(scaled, lambda user, scaled=scaled: user is not scaled)

    return rewrite


@contextlib.contextmanager
def wrong_pass(rewrite, name="post_grad_custom_post_pass"):
    with uncached(), config.patch({name: rewrite}):
        yield


@contextlib.contextmanager
def lowered_as(op, lower):
    with uncached(), mock.patch.dict(lowering.lowerings, {op: lower}):
        yield


@contextlib.contextmanager
def wrong_lowering(error, op=aten.tanh.default, cached=False):
    sound, multiply = lowering.lowerings[op], lowering.lowerings[aten.mul.Tensor]

    def wrong(*args):
        return multiply(sound(*args), 1 + error)

    with contextlib.nullcontext() if cached else uncached():
        with mock.patch.dict(lowering.lowerings, {op: wrong}):
            yield
