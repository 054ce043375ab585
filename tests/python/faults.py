"""Faults to plant in models.Net, each with the step, layer and cause at which it shows."""

import torch
import torch.nn.functional as F
from models import EVAL_STEP, HomeMade, Round
from torch import nn
from torch.ao import quantization as ao

AT = "fc1.input_quant"


def override(module, **methods):
    module.__class__ = type(type(module).__name__, (type(module),), methods)


class Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, rule):
        ctx.rule, ctx.x = rule, x
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return ctx.rule(dy, ctx.x), None


def with_gradient(rule):
    def plant(model):
        module = model.get_submodule(AT)
        forward = type(module).forward
        override(module, forward=lambda self, x: forward(self, Gradient.apply(x, rule)))

    return plant


def skips_weight_quantizer(model):
    override(
        model.fc1, forward=lambda self, x: F.linear(self.input_quant(x), self.weight, self.bias)
    )


def swaps_in_identity(model):
    model.fc1.weight_quant = nn.Identity()


def starts_elsewhere(model):
    model.get_submodule(AT).scale.zero_()


def resets_eps(model):
    model.bn.eps = 1e-5


def resets_momentum(model):
    model.bn.momentum = 0.1


def stays_training(name):
    return lambda model: override(model.get_submodule(name), train=lambda self, mode=True: self)


ANY_QUANTIZER = {
    "wrong grad functor": (with_gradient(lambda dy, x: dy / 2), 0, AT, "gradient-scaled"),
    "dropped gradient": (with_gradient(lambda dy, x: dy * 0), 0, AT, "gradient-dropped"),
    "one rule for all": (
        with_gradient(lambda dy, x: dy * (x.abs() <= 1)),
        0,
        AT,
        "gradient-clipped",
    ),
    "weight quantizer skipped": (skips_weight_quantizer, 0, "fc1.weight_quant", "left-in-float"),
    "weight quantizer removed": (swaps_in_identity, 0, "fc1.weight_quant", "left-in-float"),
    "start values": (starts_elsewhere, 0, AT, "start-values"),
    "eps reset": (resets_eps, 0, "bn", "attribute-changed"),
    "momentum reset": (resets_momentum, 0, "bn", "attribute-changed"),
    "dropout frozen": (stays_training("drop"), EVAL_STEP, "drop", "mode-frozen"),
    "batch norm frozen": (stays_training("bn"), EVAL_STEP, "bn", "mode-frozen"),
}


def observes_in_eval(self, x):
    self.observe(x)
    return Round.apply(x, self.scale.clone(), self)


def uses_old_scale(self, x):
    scale = self.scale.clone()
    if self.training:
        self.observe(x)
    return Round.apply(x, scale, self)


def observes_twice(self, x):
    HomeMade.observe(self, x)
    HomeMade.observe(self, x)


def fixed_rate(self, x):
    self.state.mul_(0.99).add_(1)
    self.accum.mul_(0.99).add_(x.detach().abs().max())
    self.scale.copy_(self.accum / self.state)


def rounds_half_away(self, x, scale):
    position = self.position(x, scale).double()
    return (
        (position.sign() * (position.abs() + 0.5).floor()).clamp(-self.levels, self.levels).float()
    )


def casts_before_clamping(self, x, scale):
    return self.position(x, scale).round().long().clamp(-self.levels, self.levels).float()


HOME_MADE = {
    "is_test ignored": ({"forward": observes_in_eval}, EVAL_STEP, "observer-updated-in-eval"),
    "old scale": ({"forward": uses_old_scale}, 0, "stale-scale"),
    "update removed": ({"observe": lambda self, x: None}, 0, "observer-not-updated"),
    "observes twice": ({"observe": observes_twice}, 0, "observer-updated-twice"),
    "fixed rate": ({"observe": fixed_rate}, 0, "moving-rate"),
    "tie rounding": ({"rounded": rounds_half_away}, 0, "tie-rounding"),
    "infinity": ({"rounded": casts_before_clamping}, 0, "infinity-not-clamped"),
}


def fake_quantize(self, x, scale, rounded):
    low, high = self.activation_post_process.quant_min, self.activation_post_process.quant_max
    level = rounded(x.detach() * (1 / scale))
    inside = (level >= low) & (level <= high)
    y = level.clamp(low, high) * scale
    return y + torch.where(inside, x - x.detach(), 0)


def stock_with(rounded=torch.round, stale=False):
    def forward(self, x):
        old = self.scale.clone()
        ao.FakeQuantize.forward(self, x)
        return fake_quantize(self, x, old if stale else self.scale.clone(), rounded)

    return lambda model: override(model.get_submodule(AT), forward=forward)


def stock_fixed_rate(model):
    model.get_submodule(AT).activation_post_process.averaging_constant = 0.1


def stock_update_removed(model):
    override(model.get_submodule(AT).activation_post_process, forward=lambda self, x: x)


STOCK = {
    "update removed": (stock_update_removed, 0, "observer-not-updated"),
    "old scale": (stock_with(stale=True), 0, "stale-scale"),
    "tie rounding": (
        stock_with(lambda u: u.sign() * (u.abs().double() + 0.5).floor().float()),
        0,
        "tie-rounding",
    ),
    "infinity": (stock_with(lambda u: u.round().long().float()), 0, "infinity-not-clamped"),
    # The first input sets the range, whatever the rate.
    "fixed rate": (stock_fixed_rate, 1, "moving-rate"),
}
