"""What every tool gets and gives, and the training loop for those that bring none.

A tool is a module with `compare(build)`, which returns an answer for each of its settings. `build`
makes fresh arguments for `qparity.check`, and is all that a tool learns of a case.
"""

import contextlib
import dataclasses
import multiprocessing
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

# First: conda's needs a newer C++ library than Paddle would load. The compiler is imported once
# here, and not in each fork.
import torch._inductor.compile_fx

# isort: split
import onnxruntime
import paddle

Arguments = dict[str, Any]
Build = Callable[[], Arguments]
Side = Literal["reference", "candidate"]
SIDES: tuple[Side, Side] = "reference", "candidate"
T = TypeVar("T")


@dataclasses.dataclass
class Answer:
    verdict: Literal["agree", "diverge", "inconclusive", "cannot take"]
    layer: str | None = None
    cause: str | None = None
    detail: str = ""


class CannotTake(Exception):
    """The tool is not made for these models, or it failed on them."""


def apart(work: Callable[[], T]) -> T:
    """Works in a forked process, since tools and cases patch the frameworks and set options."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def send() -> None:
        try:
            sender.send(work())
        except CannotTake as error:
            sender.send(error)
        except Exception as error:
            traceback.print_exc()
            sender.send(CannotTake(f"raised {error!r:.200}"))

    process = context.Process(target=send)
    process.start()
    sender.close()
    try:
        result: T | CannotTake = receiver.recv()
    except EOFError:
        result = CannotTake("its process died")
    process.join()
    if isinstance(result, CannotTake):
        raise result
    return result


def of_side(arguments: Arguments, name: str, side: Side) -> Any:
    value = arguments.get(name)
    return value[side == "candidate"] if isinstance(value, tuple) else value


def session_of(model: Any) -> Any:
    """The session that an ONNX file or a session stands for, and None for any other model."""
    if isinstance(model, str | Path):
        return onnxruntime.InferenceSession(model)
    return model if isinstance(model, onnxruntime.InferenceSession) else None


def forward(model: Any, x: Any) -> Any:
    if session := session_of(model):
        return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])
    return model(x) if callable(model) else model.run([x])[0]  # The latter is a Paddle predictor.


def steps(
    arguments: Arguments,
    side: Side,
    around: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
) -> Iterator[tuple[Any, Any]]:
    """Takes one side through the batches. Yields each output and loss, with gradients intact."""
    model, reference = arguments[side], arguments["reference"]
    in_paddle = not isinstance(model, torch.nn.Module) and isinstance(reference, paddle.nn.Layer)
    criterion, make = of_side(arguments, "loss", side), of_side(arguments, "optimizer", side)
    optimizer = make(list(model.parameters())) if make else None
    before_step = arguments.get("before_step") or (lambda model, step: None)
    # As in Dynamo's own accuracy runs: otherwise a compiled dropout draws other masks.
    torch._inductor.config.fallback_random = True
    for step, (x, target) in enumerate(arguments["batches"]):
        # The reference's mode decides whether a step trains.
        for each in [model] if model is reference else [model, reference]:
            before_step(each, step)
        if in_paddle and isinstance(x, torch.Tensor):
            x, target = paddle.to_tensor(x.numpy()), paddle.to_tensor(target.numpy())
        torch.manual_seed(step)
        with around():
            output = forward(model, x)
            loss = criterion(output, target) if criterion else None
            trains = loss is not None and reference.training
            if loss is not None and trains:
                loss.backward()
        if optimizer and trains:
            optimizer.step()
        yield output, loss
        if optimizer:
            optimizer.clear_grad() if in_paddle else optimizer.zero_grad()
