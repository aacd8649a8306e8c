"""`robustkernels export`."""

import argparse
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from robustkernels._utils.tables import format_table
from robustkernels.cli import inputs
from robustkernels.cli.outputs import check_outputs, output_path
from robustkernels.data.limits import LARGEST_SIZE
from robustkernels.engine.outputs import scores_in
from robustkernels.models import export_onnx, measure_costs
from robustkernels.models.architecture import image_shape_of, plain_backbone
from robustkernels.models.costs import ensemble_like
from robustkernels.models.export import ONNX_KIND

HELP = "Write a model as ONNX, check it with onnxruntime, and report what it costs to run."

_EXAMPLES = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_model(parser)
    add = parser.add_argument
    add("--output", type=output_path, required=True, metavar="ONNX", help="the file to write")
    add(
        "--image-shape",
        type=inputs.count,
        nargs=3,
        metavar=("C", "H", "W"),
        help="default: the shape that the model was trained or built for",
    )
    add("--backbone", metavar="MODEL", help="the plain network to compare with, if not one of ours")
    add("--threads", type=inputs.count, default=1, metavar="N", help="for the timing; default: 1")
    add("--no-costs", action="store_true", help="only write and check the file")


def run(arguments: argparse.Namespace) -> None:
    check_outputs(arguments, output=ONNX_KIND)
    model, backbone = inputs.read_model(arguments), None
    if arguments.backbone:
        backbone = inputs.read_model(argparse.Namespace(model=arguments.backbone, weights=None))
    shape = arguments.image_shape or image_shape_of(model)
    if shape is None:
        raise ValueError(f"{arguments.model} does not say what it takes: pass --image-shape C H W")
    if math.prod(shape) > 3 * LARGEST_SIZE**2:
        raise ValueError(f"--image-shape is over the limit of 3 x {LARGEST_SIZE} x {LARGEST_SIZE}")
    example = torch.rand(_EXAMPLES, *shape, generator=torch.Generator().manual_seed(0))
    model = _giving_a_tensor(model, example)
    difference = export_onnx(model, example, arguments.output)
    print(f"Wrote {arguments.output}, for any number of {'x'.join(map(str, shape))} images.")
    print(f"onnxruntime's logits are within {difference:.1e} of PyTorch's.", flush=True)
    if not arguments.no_costs:
        backbone = plain_backbone(model) if backbone is None else backbone
        print(f"\n{_cost_report(model, backbone, example, arguments.threads)}")


def _giving_a_tensor(model: nn.Module, example: Tensor) -> nn.Module:
    """Finds the scores in a dict, a tuple or the like once, as a search could not be exported."""
    try:
        with torch.no_grad():
            output = model.eval()(example.clone())
    except (RuntimeError, ValueError):  # The export names the cause.
        return model
    if isinstance(output, Tensor):
        return model
    address = scores_in("export", output, example).data_ptr()
    addresses = [isinstance(part, Tensor) and part.data_ptr() for part in _parts(output)]
    return _OnePart(model, addresses.index(address))


class _OnePart(nn.Module):
    def __init__(self, model: nn.Module, index: int) -> None:
        super().__init__()
        self.model, self.index = model, index

    def forward(self, x: Tensor) -> Any:
        return _parts(self.model(x))[self.index]


def _parts(output: Any) -> list[Any]:
    if hasattr(output, "logits"):
        return [output.logits]
    return list(output.values() if isinstance(output, Mapping) else output)


def _cost_report(
    model: nn.Module, backbone: nn.Module | None, example: Tensor, threads: int
) -> str:
    models = {"this model": model}
    notes = [
        f"For one image. Latency is onnxruntime's median on this CPU, with --threads {threads}."
    ]
    if backbone is None:
        notes.append("To compare with the plain network, pass it as --backbone module:function.")
    elif backbone is model:
        models["ensemble of 3"] = ensemble_like(model)
    else:
        models |= {"plain backbone": backbone, "ensemble of 3": ensemble_like(backbone)}
    rows = [["", "parameters", "multiply-adds", "file kB", "latency ms"]]
    for name, cost in measure_costs(models, example, threads=threads).items():
        counts = cost.parameters, cost.multiply_adds, round(cost.file_bytes / 1000)
        rows.append([name, *(f"{count:,}" for count in counts), f"{1000 * cost.latency:.3f}"])
    return "\n".join([format_table(rows, "<>>>>"), "", *notes])
