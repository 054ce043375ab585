"""What qparity.check costs as a model grows, beside plain training, as a Markdown table.

A Llama with torchao's QAT takes two steps of AdamW in bfloat16, each case in a process of its own.
Time is CPU time, from when the models are built. Memory is the whole process's peak.
"""

import argparse
import copy
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))

NAMES = "hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size"
SIZES = {
    "35M": (512, 1536, 8, 8000),
    "110M": (768, 2048, 12, 16000),
    "374M": (1024, 2816, 24, 32000),
}
CASES = {
    "plain": "Plain training, one model",
    "copy": "A copy",
    "copy+out": "A copy, with `out`",
    "sdpa": "`eager` and `sdpa`",
    "sdpa+out": "`eager` and `sdpa`, with `out`",
    "forward+out": "A norm's eps of 1.1e-6 for 1e-6, with `out`",
    "gradient+out": "A gradient that is 1% short in step 1, with `out`",
}
STEPS = 2


def run(size: str, case: str, tokens: int) -> dict[str, Any]:
    # Not in the parent, since a child's peak starts at its parent's.
    import qat_llama
    import torch

    import qparity

    torch.set_num_threads(1)
    kind, _, out = case.partition("+")
    sizes = dict(zip(NAMES, SIZES[size], strict=True))
    batches = qat_llama.batches(STEPS, (1, tokens), sizes["vocab_size"])
    model = qat_llama.llama(sizes, "eager", torch.bfloat16)
    if kind == "plain":
        start, optimizer = time.process_time(), torch.optim.AdamW(model.parameters())
        for x, target in batches:
            optimizer.zero_grad()
            qat_llama.loss(model(x), target).backward()
            optimizer.step()
        return {"seconds": time.process_time() - start}

    candidate = copy.deepcopy(model)
    if kind != "copy":
        candidate.set_attn_implementation("sdpa")
    middle = f"model.layers.{sizes['num_hidden_layers'] // 2}"
    expected = {
        "forward": (0, f"{middle}.input_layernorm"),
        "gradient": (1, f"{middle}.mlp.up_proj"),
    }.get(kind)

    def plant(side: Any, step: int) -> None:
        if side is candidate and expected is not None and step == expected[0]:
            layer = side.get_submodule(expected[1])
            if kind == "forward":
                layer.variance_epsilon *= 1.1
            else:
                layer.weight.register_hook(lambda gradient: gradient * 0.99)

    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        result = qparity.check(
            model,
            candidate,
            batches,
            loss=qat_llama.loss,
            optimizer=torch.optim.AdamW,
            before_step=plant,
            out=folder if out else None,
        )
        seconds = time.process_time() - start
    print(result, file=sys.stderr)
    if expected is None:
        result.assert_agree()
    elif result.first is None or (result.first.step, result.first.layer) != expected:
        sys.exit(f"the fault is in step {expected[0]}, in {expected[1]}")
    return {"seconds": seconds}


def measured(size: str, case: str, tokens: int, limit: float) -> tuple[float, float]:
    """Seconds and GiB."""
    words = [sys.executable, __file__, "--child", "--tokens", str(tokens)]
    words += ["--sizes", size, "--cases", case]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as child:
        while child.poll() is None:
            pages = int(Path(f"/proc/{child.pid}/statm").read_text().split()[1])
            if pages * resource.getpagesize() > limit * 2**30:
                child.kill()
                sys.exit(f"{case} at {size} needs more than {limit} GiB")
            time.sleep(0.1)
        if child.returncode:
            sys.exit(f"{case} at {size} failed")
        figures = json.loads(child.communicate()[0])
    return figures["seconds"], figures["peak"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--limit", type=float, default=17, help="GiB at which a case is ended")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        figures = run(options.sizes[0], options.cases[0], options.tokens)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(json.dumps(figures | {"peak": peak}))
        return
    print(f"| Two steps of {options.tokens} tokens | {' | '.join(options.sizes)} |")
    print("|---" * (len(options.sizes) + 1) + "|")
    for case in options.cases:
        cells = (measured(size, case, options.tokens, options.limit) for size in options.sizes)
        row = " | ".join(f"{seconds:.1f} s, {peak:.2f} GiB" for seconds, peak in cells)
        print(f"| {CASES[case]} | {row} |", flush=True)


if __name__ == "__main__":
    main()
