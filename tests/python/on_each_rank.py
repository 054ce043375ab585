"""Checks some of rank_cases, under torchrun. Usage: on_each_rank.py FOLDER CASE..."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from rank_cases import CASES, data, local

import qparity


def trained(model):
    torch.manual_seed(0)
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1)
    for x, target in data(0, steps=2):
        optimizer.zero_grad()
        F.cross_entropy(model(x), target).backward()
        optimizer.step()
    return [local(each) for each in model.state_dict().values()]


def outcome(case, folder):
    name, then, _ = case.partition(", then trains")
    arguments = CASES[name]()
    try:
        result = qparity.check(**arguments, out=folder / name)
    except OSError as error:
        return {"raised": str(error)}
    fields = {"text": str(result), **result.to_dict()}
    if then:
        unchecked = CASES[name]()["candidate"]
        for each in (unchecked, arguments["candidate"]):
            getattr(each, "module", each).act._forward_pre_hooks.clear()
        fields["unharmed"] = all(
            map(torch.equal, trained(arguments["candidate"]), trained(unchecked))
        )
    return fields


if __name__ == "__main__":
    dist.init_process_group("gloo")
    folder = Path(sys.argv[1])
    outcomes = {case: outcome(case, folder) for case in sys.argv[2:]}
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()
