"""Shows, without qparity, each difference that deployed.py finds in an unmodified release."""

import deployed
import torch


def reduced_range() -> None:
    model, integers, _ = deployed.through_fx("x86", 1)
    grid = integers.conv1_input_scale_0, integers.conv1_input_zero_point_0
    x = torch.full((1,), 100.0)
    tops = model.activation_post_process_0(x), torch.quantize_per_tensor(x, *grid, torch.quint8)
    print(
        "x86: an input of 100 becomes {:.4g} in training, and {:.4g}".format(
            *(t.dequantize().item() for t in tops)
        )
    )


def fused_scale() -> None:
    model, integers, _ = deployed.through_pt2e(fused=True)
    used = []
    for graph in (model, integers):
        product = next(each for each in graph.graph.nodes if "conv2d" in str(each.target))
        used.append(product.args[1])
    scales = model.get_submodule(used[0].target).scale.item(), used[1].args[1]
    print("PT2E: conv1's weights have the scale {:.7g} in training, and {:.7g}".format(*scales))


def one_more_level() -> None:
    model, integers, _ = deployed.lenet(saved=False)
    layer = model.fc[0]
    levels = layer.weight_quanter(layer.weight) / layer.weight_quanter.scales() * 127
    lowest = levels.min().item(), integers.fc[0].weight.min().item()
    print("Paddle: fc.0's lowest level is {:.0f} in training, and {:.0f}".format(*lowest))


def saved_dequantizer() -> None:
    model, loaded, batches = deployed.lenet(saved=True)
    tops = (each(batches[0]).abs().max().item() for each in (model, loaded))
    print("Paddle, saved: the largest score is {:.4g} in training, and {:.4g}".format(*tops))


if __name__ == "__main__":
    reduced_range()
    fused_scale()
    one_more_level()
    saved_dequantizer()
