"""A Trainer's run under torchrun, and two that follow it. Usage: trainer_ranks.py FOLDER"""

import json
import os
import sys
from pathlib import Path

from test_torch_trainer import llama, llama_trainer, recorded

folder, verdicts = Path(sys.argv[1]), []
for name, factor in (("a", 1), ("b", 1), ("c", 1.01)):
    model = llama("sdpa" if name == "a" else "eager")
    llama_trainer.scale_attention(model, factor)
    trainer = llama_trainer.trainer(model, folder, max_steps=3, ddp_backend="gloo")
    options = {} if name == "a" else {"follow": folder / "a.h5"}
    if (result := recorded(trainer, folder / f"{name}.h5", **options)) is not None:
        verdicts.append([result.verdict, result.first and result.first.layer, result.reason])
(folder / f"verdicts{os.environ['RANK']}.json").write_text(json.dumps(verdicts))
