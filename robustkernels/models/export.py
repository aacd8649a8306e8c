"""Writes a classifier as ONNX, in standard operators only."""

import copy
import json
import math

import torch
from torch import Tensor, nn

from robustkernels._utils.files import Location, check_replaceable, replacing
from robustkernels._utils.modules import unwrap_model
from robustkernels.data.classes import class_names_of, preprocessing_of
from robustkernels.models.onnx_runtime import require_onnx, runner

ONNX_KIND = "robustkernels ONNX file"
OPSET = 18  # The oldest that torch writes without converting, so the most runtimes read it.
_TOLERANCE = 1e-4  # Relative to the largest logit, or to 1 if that is smaller.


def export_onnx(model: nn.Module, example: Tensor, path: Location) -> float:
    """Writes ``model`` in eval mode and float32, from ``images`` of any batch size to ``logits``.

    The file is written only if onnxruntime agrees with the model on ``example``, a batch, and at
    two other batch sizes. Returns the largest difference in a logit.

    Args:
        model: any module, also a wrapped one. Its ``class_names`` and ``preprocessing`` go into the
            file's metadata.
        example: a batch that it takes.
        path: the file. One that this function did not write is never replaced.
    """
    check_replaceable(path, ONNX_KIND)
    deployed, example = as_deployed(model, example)
    content = to_onnx(deployed, example)
    difference = _largest_difference(content, deployed, example)
    with replacing(path, ONNX_KIND) as file:
        file.write(content)
    return difference


def as_deployed(model: nn.Module, example: Tensor) -> tuple[nn.Module, Tensor]:
    """Copies of both on the CPU in float32, the model in eval mode."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"export: the model must be an nn.Module, got {type(model).__name__}")
    if not isinstance(example, Tensor) or not example.is_floating_point():
        raise TypeError("export: example must be a tensor of floating-point images")
    if example.ndim < 2 or not len(example):
        raise ValueError(f"export: example must be a batch, got shape {list(example.shape)}")
    model = _unwrapped(copy.deepcopy(unwrap_model(model))).to("cpu", torch.float32).eval()
    example = example.detach().to("cpu", torch.float32).contiguous()
    try:
        with torch.no_grad():
            logits = model(_batch_of(2, example))
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"export: the model fails on images of shape {list(example.shape[1:])}: {error}"
        ) from error
    if not isinstance(logits, Tensor):
        raise ValueError(f"export: the model returned a {type(logits).__name__}, not logits")
    return model, example


def to_onnx(model: nn.Module, example: Tensor) -> bytes:
    """For what ``as_deployed`` returns."""
    require_onnx()
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    # torch.export would take a batch size of 1 for a constant.
    inputs, shapes = (_batch_of(2, example),), ({0: torch.export.Dim("batch")},)
    try:
        # The sequence gives any forward, also one of *args, the single argument of `shapes`.
        program = torch.export.export(nn.Sequential(model), inputs, dynamic_shapes=shapes)
        ours = {torch.ops.robustkernels.branch_average.default: _plain_branch_average}
        exported = torch.onnx.export(
            program.run_decompositions(ours),
            dynamic_shapes=shapes,
            input_names=["images"],
            output_names=["logits"],
            opset_version=OPSET,
            verbose=False,
        )
    except RuntimeError as error:
        raise ValueError(
            f"export: torch cannot export {type(model).__name__} for any batch size: {error}"
        ) from error
    assert exported is not None
    ClearMetadataAndDocStringPass()(exported.model)  # It holds source lines and their paths.
    exported.model.producer_name, exported.model.producer_version = ONNX_KIND, None
    known = {"class_names": class_names_of(model), "preprocessing": preprocessing_of(model)}
    exported.model.metadata_props.update({k: json.dumps(v) for k, v in known.items() if v})
    content: bytes = exported.model_proto.SerializeToString()
    return content


def _unwrapped(model: nn.Module) -> nn.Module:
    for name, child in model.named_children():
        setattr(model, name, _unwrapped(unwrap_model(child)))
    return model


def _plain_branch_average(logits: Tensor, autocast: bool) -> Tensor:
    """Without the reference's guards for gradients, whose operators small runtimes lack."""
    return logits.log_softmax(2).logsumexp(1) - math.log(logits.shape[1])


def _batch_of(count: int, example: Tensor) -> Tensor:
    return example[torch.arange(count) % len(example)]


@torch.no_grad()
def _largest_difference(content: bytes, model: nn.Module, example: Tensor) -> float:
    run, largest = runner(content), 0.0
    noise = torch.rand(
        len(example) + 2, *example.shape[1:], generator=torch.Generator().manual_seed(0)
    )
    for x in (example, example[:1], noise):
        expected = model(x.clone())
        if not expected.isfinite().all():
            raise ValueError("export: the model's logits are not finite")
        difference = float((torch.from_numpy(run(x.numpy())) - expected).abs().max())
        if not difference <= _TOLERANCE * max(float(expected.abs().max()), 1):
            raise ValueError(
                f"export: onnxruntime's logits differ from the model's by {difference:.3g} on a "
                f"batch of {len(x)}, so nothing was written. Is the model random in eval mode?"
            )
        largest = max(largest, difference)
    return largest
