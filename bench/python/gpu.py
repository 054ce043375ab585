"""ResNet-18 with QAT on a CUDA device, which must agree: with the CPU, and with Triton kernels.

Usage: gpu.py cpu|cpu-no-tf32|triton|triton-bfloat16 ...
"""

import copy
import sys
import time

import qat_resnet
import torch
import torch.nn.functional as F

import qparity


def run(name: str) -> qparity.Result:
    torch.manual_seed(0)
    torch.compiler.reset()
    torch.backends.cudnn.allow_tf32 = name != "cpu-no-tf32"
    reference = qat_resnet.prepared(qat_resnet.resnet18(), bits=8)
    candidate = copy.deepcopy(reference).cuda()
    if name.startswith("triton"):
        reference, candidate = reference.cuda(), torch.compile(candidate)
    with torch.autocast("cuda", torch.bfloat16, enabled=name.endswith("bfloat16")):
        return qparity.check(
            reference,
            candidate,
            [(torch.randn(8, 3, 128, 128), torch.randint(1000, [8])) for _ in range(5)],
            loss=F.cross_entropy,
            optimizer=lambda params: torch.optim.SGD(params, 0.01, momentum=0.9),
        )


if __name__ == "__main__":
    results = []
    for name in sys.argv[1:]:
        start = time.perf_counter()
        results.append(run(name))
        where = f"PyTorch {torch.__version__}, {torch.cuda.get_device_name()}"
        print(f"{name}, {where}, {time.perf_counter() - start:.0f} s\n{results[-1]}\n", flush=True)
    sys.exit(0 if results and all(results) else 1)
