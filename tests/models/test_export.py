import pytest
import torch
from torch import nn

from robustkernels._utils.files import check_replaceable
from robustkernels.models import (
    CifarResNet,
    Ensemble,
    MultiExit,
    Normalize,
    export_onnx,
    onnx_runtime,
)
from robustkernels.models.export import ONNX_KIND

X = torch.rand(5, 3, 12, 12, generator=torch.Generator().manual_seed(0))


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(X[0].numel(), 4))


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = linear(), function

    def forward(self, *args):
        return self.function(self.linear(*args))


def run(path, x):
    return torch.from_numpy(onnx_runtime.runner(path.read_bytes())(x.numpy()))


def test_a_fused_model_runs_at_any_batch_size_in_standard_operators(tmp_path):
    exits = MultiExit(
        CifarResNet(8, width=4), ["layer1", "layer2", "layer3"], 4, X, pyramid_width=4, exit_width=4
    )
    model, path = nn.Sequential(Normalize(0.5, 0.2), exits), tmp_path / "model.onnx"
    model(X)  # Moves the BatchNorm statistics.
    assert export_onnx(model, X[:1], path) < 1e-5
    assert all(module.training for module in model.modules())
    for count in (1, 2, 5):
        torch.testing.assert_close(run(path, X[:count]), model.eval()(X[:count]))

    import onnx

    written = onnx.load(path)
    onnx.checker.check_model(written, full_check=True)
    assert {node.domain for node in written.graph.node} == {""} and not written.functions
    assert path.read_bytes().count(b"robustkernels") == 1  # As its producer.
    assert list(tmp_path.iterdir()) == [path]


def test_a_confident_float64_ensemble_keeps_finite_logits(tmp_path):
    model = Ensemble([Then(lambda logits: 1e4 * logits) for _ in range(2)]).double()
    export_onnx(model, X.double(), tmp_path / "model.onnx")
    expected = model(X.double()).float()
    assert expected.min() < -200  # Its exponential is 0 in float32.
    torch.testing.assert_close(run(tmp_path / "model.onnx", X), expected, rtol=0, atol=0.1)


def test_a_file_that_disagrees_with_the_model_is_not_written(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"\x08(robustkernels ONNX file)")
    with pytest.raises(ValueError, match="differ from the model's"):
        export_onnx(Then(lambda logits: logits + torch.rand_like(logits)), X, path)
    assert path.read_bytes() == b"\x08(robustkernels ONNX file)"


@pytest.mark.parametrize(
    ("model", "example", "message"),
    [
        (linear(), X[:, :1], r"fails on images of shape \[1, 12, 12\]"),
        (linear(), X[:0], "must be a batch"),
        (Then(lambda logits: (logits,)), X, "returned a tuple"),
        (Then(lambda logits: logits / 0), X, "not finite"),
        (Then(lambda logits: logits.view(2, 4)), X, "for any batch size"),
    ],
)
def test_what_cannot_be_exported_is_named(tmp_path, model, example, message):
    with pytest.raises(ValueError, match=message):
        export_onnx(model, example, tmp_path / "model.onnx")


def test_wrappers_are_left_out_and_class_names_kept(tmp_path):
    model = nn.Sequential(Normalize(0.5, 2), nn.DataParallel(linear()))
    model.class_names = list("abcd")
    export_onnx(torch.compile(model, backend="eager"), X, tmp_path / "model.onnx")
    torch.testing.assert_close(run(tmp_path / "model.onnx", X), model(X))
    written = (tmp_path / "model.onnx").read_bytes()
    assert b'["a", "b", "c", "d"]' in written
    check_replaceable(tmp_path / "model.onnx", ONNX_KIND)
    assert isinstance(model[1], nn.DataParallel)


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_runtime, "_PACKAGES", ("onnx", "absent_package"))
    with pytest.raises(ImportError, match=r"needs absent_package: pip install .*\[export\]"):
        export_onnx(linear(), X, tmp_path / "model.onnx")
