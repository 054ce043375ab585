"""Our quantizers beside PyTorch's, torchao's and Paddle's, on one thread."""

from collections.abc import Callable, Iterator
from importlib.metadata import version

import torch
from timing import our_seconds, print_table, seconds
from torch_models import activation_quantizer, weight_quantizer
from torchao.quantization import qat

Work = Callable[[], object]


def torch_passes(quantizer: torch.nn.Module, side: int) -> dict[str, Work]:
    x = torch.randn(side, side, requires_grad=True)
    y, dy = quantizer(x), torch.ones(side, side)
    return {
        "forward": lambda: quantizer(x),
        "backward": lambda: torch.autograd.grad(y, x, dy, retain_graph=True),
    }


def paddle_forward(side: int) -> Work:
    # After torch, since conda's needs a newer C++ library than Paddle would load.
    import paddle

    quantizer = paddle.nn.quant.quant_layers.FakeQuantMovingAverageAbsMax()
    x = paddle.randn([side, side])
    return lambda: quantizer(x)


def row(name: str, side: int, peer: Work) -> list[str]:
    ours, theirs = our_seconds("quantizer_bench", f"{name}/{side}"), seconds(peer)
    return [
        name.replace("_", " "),
        f"{side * side:,}",
        f"{ours['seconds'] / side**2 * 1e9:.2f}",
        f"{theirs / side**2 * 1e9:.2f}",
        f"{theirs / ours['seconds']:.1f}x",
        f"{ours['times_memcpy']:.2f}x",
    ]


def rows() -> Iterator[list[str]]:
    for side in (512, 4096):
        yield row("fused_forward", side, torch_passes(activation_quantizer(), side)["forward"])
        yield row("paddle_forward", side, paddle_forward(side))
    yield row("fused_backward", 512, torch_passes(activation_quantizer(), 512)["backward"])
    per_group = qat.IntxFakeQuantizer(qat.IntxFakeQuantizeConfig(torch.int4, group_size=32))
    for name, quantizer in (("per_channel", weight_quantizer(True)), ("per_group", per_group)):
        for direction, work in torch_passes(quantizer, 512).items():
            yield row(f"{name}_{direction}", 512, work)


def main() -> None:
    torch.set_num_threads(1)
    print(f"PyTorch {torch.__version__}, Paddle {version('paddlepaddle')}\n")
    print_table(["Kernel", "Floats", "Ours, ns", "Peer, ns", "Faster by", "Times `memcpy`"], rows())


if __name__ == "__main__":
    main()
