"""What `fit` does with the models, data and folders that users really bring."""

import copy
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn.utils import parametrizations
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

import robustkernels as rk
from robustkernels.models import load_checkpoint
from robustkernels.training import (
    PGDAT,
    Diversity,
    FastAT,
    InformationBottleneck,
    Standard,
    UselessModel,
    WeightAverage,
    fit_recipe,
    named_recipe,
)
from tests.training.kit import assert_same_weights, make_resnet

fit = partial(rk.fit, epochs=1, progress=False)
pytestmark = pytest.mark.filterwarnings("ignore::robustkernels.training.UselessModel")


def with_batch_norm():
    body = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.BatchNorm2d(2, affine=False))
    return nn.Sequential(body, nn.Flatten(), nn.BatchNorm1d(72), nn.Linear(72, 10))


@pytest.mark.parametrize("how", ["no gradients", "loaded", "not in the optimizer", "eval mode"])
def test_frozen_layers_keep_their_statistics(how, batch):
    model, options = with_batch_norm(), dict(method=FastAT(0.1), ema=0.9)
    if how == "not in the optimizer":
        options["optimizer"] = SGD(model[1:].parameters(), 0.1)
    elif how == "eval mode":
        model[0][1:].eval()
    else:
        model.train(how != "loaded")[0].requires_grad_(False)
    fit(model, batch, **options)
    assert [bool(layer.running_mean.any()) for layer in (*model[0][1:], model[2])] == [0, 0, 1]


def test_a_block_that_was_loaded_in_eval_mode_trains(batch):
    model = with_batch_norm()
    model[0].eval()
    fit(model, batch)
    assert model[0][1].running_mean.any()


class Scripted(nn.Module):
    """Right in its second epoch, with little margin. In the others it gives 1 above `edge`."""

    def __init__(self, edge=9.0):
        super().__init__()
        self.edge = edge
        self.weight = nn.Parameter(torch.zeros(()))
        self.register_buffer("epochs", torch.zeros(()))

    def forward(self, x):
        self.epochs += self.training
        margin = x - (0.51 if self.epochs == 2 else self.edge) + 0 * self.weight
        return torch.cat([-margin, margin], 1)


IMBALANCED = torch.linspace(0.1, 0.61, 50)[:, None], (torch.arange(50) >= 40).long()


@pytest.mark.parametrize("edge", [9.0, 0.58])
def test_a_nearly_constant_classifier_is_never_kept_over_a_useful_one(edge):
    model, options = (
        Scripted(edge),
        dict(method=PGDAT(0.1, steps=1), validation=IMBALANCED, epochs=3),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", UselessModel)
        history = fit(model, IMBALANCED, **options)
    assert history[0].robust_accuracy > history[1].robust_accuracy
    assert [epoch.best for epoch in history] == [True, True, False] and model.epochs == 2


@pytest.mark.parametrize("validation", [IMBALANCED, None])
def test_a_run_that_ends_constant_says_so(validation):
    with pytest.warns(UselessModel, match="constant answer") as caught:
        fit(Scripted(), IMBALANCED, validation=validation)
    assert caught[0].filename == __file__


def test_a_run_that_ends_without_robustness_says_so():
    with pytest.warns(UselessModel, match="is not robust: 0.0%"):
        fit(Scripted(), IMBALANCED, method=PGDAT(0.6, steps=2), validation=IMBALANCED, epochs=2)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normed", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_an_average_keeps_the_spectral_norm(normed):
    torch.manual_seed(0)
    layer = normed(nn.Linear(16, 16))
    average = WeightAverage(layer, 0.9)
    for _ in range(100):
        for weight in layer.parameters():
            weight.data += 0.3 * torch.randn_like(weight)
        layer(torch.ones(16))
        average.update()
    average.model(torch.ones(16))
    norm = torch.linalg.matrix_norm(average.model.weight.detach(), 2)
    assert norm == pytest.approx(1, abs=0.05)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_and_infinite_buffers_survive_averaging_and_resuming(batch, tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.utils.weight_norm(nn.Linear(64, 10)))
    model.register_buffer("mask", torch.tensor(-torch.inf))
    method = InformationBottleneck(model, eps=0.1)
    for _ in range(2):
        fit(model, batch, method=method, ema=0.9, out=tmp_path, resume=True)
    assert model.mask == -torch.inf and model(batch[0]).isfinite().all()


def test_fused_sgd_survives_a_skipped_first_step_in_float16(linear, batch):
    linear[2].weight.data *= 100
    optimizer = SGD(linear.parameters(), 0.01, 0.9, fused=True)
    torch.use_deterministic_algorithms(True)  # Fills uninitialised memory with NaN.
    try:
        options = dict(optimizer=optimizer, precision=torch.float16, epochs=3, batch_size=2)
        history = fit(linear, (batch[0] * 4, batch[1]), **options)
    finally:
        torch.use_deterministic_algorithms(False)
    assert history[-1].loss < history[0].loss


@pytest.mark.parametrize("as_loader", [False, True])
def test_validation_keeps_to_the_batch_size(as_loader, linear, batch):
    sizes, data = [], DataLoader(TensorDataset(*batch), 4) if as_loader else batch
    linear.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    fit(linear, data, method=FastAT(0.1), batch_size=128 if as_loader else 4, validation=batch)
    assert max(sizes) == 4


def test_a_failed_validation_does_not_cost_the_epoch(linear, batch, tmp_path, monkeypatch):
    batches, options = [], dict(validation=batch, out=tmp_path, resume=True)
    options["augment"] = lambda x: batches.append(x) or x
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("robustkernels.training.loop.validation.Validator.__call__", lambda *_: 1 / 0)
        fit(copy.deepcopy(linear), batch, **options)
    (epoch,) = fit(linear, batch, **options)
    assert (len(batches), epoch.images, epoch.best) == (1, 32, True)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(out="taken"), "holds a run already"),
        (dict(out="taken", resume=True), "has method = Standard"),
        (dict(out="mine", resume=True), "would replace mine/metrics.jsonl"),
        (dict(augment=rk.data.Augment(shift=9)), "shift of 9"),
        (dict(schedule="cosin"), "schedule must be"),
        (dict(loss=Diversity()), "has no branches"),
        (dict(validation=(torch.rand(2, 1, 8, 8), torch.tensor([0, 10]))), "labels span"),
        (dict(validation=iter([])), "read only once"),
        (dict(workers=10**6), "workers is at most 256"),
    ],
)
def test_a_refused_call_changes_no_weight_and_no_file(
    changes, message, resnet, batch, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    fit(make_resnet(), batch, out="taken")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/metrics.jsonl").write_text("mine")
    files, before, changes = contents(tmp_path), copy.deepcopy(resnet), dict(changes)
    method = InformationBottleneck(make_resnet(1), loss=changes.pop("loss", None))
    optimizer = SGD(resnet.parameters(), 0.1)
    options = dict(method=method, optimizer=optimizer, schedule="triangular", out="new/run")
    with pytest.raises((OSError, TypeError, ValueError), match=message):
        fit(resnet, batch, **options | changes)
    assert_same_weights(resnet, before)
    assert contents(tmp_path) == files and optimizer.param_groups[0]["lr"] == 0.1
    method.prepare(resnet)
    assert_same_weights(resnet, method.teacher)


def test_a_student_is_refused_before_its_teacher_is_trained(resnet, batch, tmp_path):
    with pytest.raises(ValueError, match="did you mean 8/255"):
        fit_recipe(resnet, batch, named_recipe("ib", eps=8, epochs=1), out=tmp_path)
    assert not contents(tmp_path)


def test_a_run_that_diverges_leaves_the_last_whole_epochs_weights(linear, batch):
    good, options = [], dict(epochs=2, batch_size=8)
    options["on_epoch"] = lambda _, model: good.append(copy.deepcopy(model))
    with pytest.raises(FloatingPointError):
        fit(linear, batch, augment=lambda x: x * torch.nan if good else x, **options)
    assert_same_weights(linear, good[0])


def scheduled(model, make):
    optimizer = SGD(model.parameters(), 0.1, 0.9)
    return dict(optimizer=optimizer, scheduler=make(optimizer))


def in_sequence(optimizer, milestone):
    parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.StepLR(optimizer, 2)]
    return lr_scheduler.SequentialLR(optimizer, parts, [milestone])


X, Y = torch.linspace(0, 1, 20 * 64).view(20, 1, 8, 8), torch.arange(20) % 10
CHANGES = {
    "data": lambda m, n: dict(data=TensorDataset(X, (Y + n) % 10)),
    "data of a loader": lambda m, n: dict(data=DataLoader(TensorDataset(X**n, Y), 8, shuffle=True)),
    "data at its end": lambda m, n: dict(data=(torch.cat([X[:-1], X[-1:] / n]), Y)),
    "validation": lambda m, n: dict(validation=(X, (Y + n) % 10)),
    "optimizer": lambda m, n: dict(optimizer=SGD(m.parameters(), 0.1, 0.9 / n)),
    "optimizer of other weights": lambda m, n: dict(optimizer=SGD([*m.parameters()][-n:], 0.1)),
    "scheduler": lambda m, n: scheduled(m, lambda o: lr_scheduler.OneCycleLR(o, 1, 9 * n)),
    "scheduler by a function": lambda m, n: scheduled(
        m, lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (n + step))
    ),
    "scheduler of parts": lambda m, n: scheduled(m, partial(in_sequence, milestone=n)),
    "method by its attack": lambda m, n: dict(method=Standard(attack=lambda _, x, y: x / n)),
    "method by its teacher": lambda m, n: dict(method=InformationBottleneck(make_resnet(n))),
    "method by its loss": lambda m, n: dict(
        method=Standard(loss=nn.CrossEntropyLoss(Y[:10] + 1.0 * n))
    ),
    "method that reads the model": lambda m, n: dict(
        method=Standard(loss=lambda z, y: z.mean() + n * next(m.parameters()).norm())
    ),
    "augment": lambda m, n: dict(augment=partial(torch.div, other=n)),
    "batch_size of a loader": lambda m, n: dict(data=DataLoader(TensorDataset(X, Y), 10 + n)),
    "0.mean": lambda m, n: dict(model=nn.Sequential(rk.models.Normalize(n / 4, 1), m)),
    "model": lambda m, n: dict(model=nn.Sequential(m, (nn.ReLU(), nn.Tanh())[n - 1])),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_resume_takes_the_same_objects_or_equal_ones_and_no_others(name, tmp_path):
    def arguments(n):
        model = make_resnet()
        return dict(model=model, data=(X, Y), out=tmp_path, resume=True) | CHANGES[name](model, n)

    history = fit(**(used := arguments(1)))
    assert fit(**used) == fit(**arguments(1)) == history
    with pytest.raises(ValueError, match=f"has {name.split()[0]} = "):
        fit(**arguments(2))


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (x.double().numpy(), y.float().numpy()[:, None]),
        lambda x, y: DataLoader([dict(image=i, label=k) for i, k in zip(x, y, strict=True)], 32),
        lambda x, y: [(x, y, "more")],
    ],
)
def test_every_form_of_data_gives_the_same_run(form, linear, batch):
    linear[1].p = 0
    (expected,) = fit(copy.deepcopy(linear), batch, validation=batch)
    (found,) = fit(linear, form(*batch), validation=form(*batch), batch_size=np.int64(32))
    assert found.loss == pytest.approx(expected.loss)
    assert found.validation_accuracy == expected.validation_accuracy


class Giving(nn.Module):
    """A model whose logits come back in another form. It has a head that training leaves unused."""

    def __init__(self, form, columns=10):
        super().__init__()
        torch.manual_seed(0)
        self.auxiliary, self.head, self.form = nn.Linear(64, 10), nn.Linear(64, columns), form

    def forward(self, x):
        x = x.sub_(0.5) if self.form == "in place" else x - 0.5
        auxiliary, z = self.auxiliary(x.flatten(1)), self.head(x.flatten(1))
        forms = {
            "object": lambda: SimpleNamespace(logits=z),
            "dict": lambda: {"logits": z, "more": auxiliary},
            "auxiliary": lambda: (z, auxiliary) if self.training else z,
            "auxiliary first": lambda: (auxiliary, z) if self.training else z,
            "named logits": lambda: {"output": auxiliary, "class_logits": z},
            "softmax": lambda: z.softmax(1),
            "softmax in eval mode": lambda: z if self.training else z.softmax(1),
            "one logit": lambda: z[:, 0],
            "sigmoid": z.sigmoid,
            "padded": lambda: nn.functional.pad(z, (1, 0)),
        }
        return forms.get(self.form, lambda: z)()


@pytest.mark.parametrize(
    "form",
    [
        "object",
        "dict",
        "named logits",
        "auxiliary",
        "auxiliary first",
        "softmax",
        "softmax in eval mode",
        "in place",
        "one logit",
        "sigmoid",
    ],
)
def test_every_form_of_output_gives_the_same_run(form, batch, tmp_path):
    is_binary = form in ("one logit", "sigmoid")
    x, y = batch[0].clone(), batch[1] % 2 if is_binary else batch[1]

    def train(form):
        model = Giving(form, 1 if is_binary else 10)
        method = rk.training.TRADES(0.1, steps=2, awp=0.01)
        options = dict(validation=(x, y), ema=0.5, out=tmp_path / form)
        (epoch,) = fit(model, (x, y), method=method, batch_size=16, **options)
        InformationBottleneck(model, eps=0.1).step(model.train(), SGD(model.parameters()), x, y)
        saved = rk.models.load_weights(copy.deepcopy(model), tmp_path / form / "best.safetensors")
        return model.state_dict(), saved.state_dict(), epoch.loss, epoch.robust_accuracy

    torch.testing.assert_close(train(form), train("padded" if is_binary else "plain"))
    assert torch.equal(x, batch[0])


def test_class_names_reach_the_checkpoints_and_the_validation_data(tmp_path):
    for folder, names in {"train": ["cat", "dog"], "check": ["Dog"]}.items():
        for name in names:
            (tmp_path / folder / name).mkdir(parents=True)
            pixels = np.full((9, 9), 255 * (name != "cat"), np.uint8)
            Image.fromarray(pixels).save(tmp_path / folder / name / "0.png")
    torch.manual_seed(0)
    model = rk.models.SmallCNN((1, 8, 8), 2)
    data = rk.data.ImageFolder(tmp_path / "train", grey=True, size=8)
    options = dict(validation=rk.data.ImageFolder(tmp_path / "check"), out=tmp_path / "run")
    assert fit(model, data, epochs=20, lr=0.01, **options)[-1].validation_accuracy == 1
    for trained in (model, load_checkpoint(tmp_path / "run/best.safetensors").model):
        assert (trained.class_names, trained.preprocessing) == (["cat", "dog"], data.preprocessing)


def named(*names):
    """Each row is the one-hot code of its class among ant, bee and cow."""
    x = torch.tensor([[float(n.lower() == k) for k in ("ant", "bee", "cow")] for n in names])
    return rk.data.ImageSet(x, range(len(names)), names)


def knowing_animals(outputs=3):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, outputs))
    for layer in model:
        nn.init.eye_(layer.weight), nn.init.zeros_(layer.bias)
    model.class_names = ["ant", "bee", "cow"]
    return model


@pytest.mark.parametrize("names", [("bee", "cow"), ("Cow", "ant", "bee")])
@pytest.mark.parametrize("through", ["itself", "a loader", "its teacher"])
def test_fine_tuning_keeps_the_labels_of_known_classes(names, through):
    model, data, method = knowing_animals(), named(*names), None
    if through == "its teacher":
        method, model.class_names = InformationBottleneck(model, eps=0.01), None
    given = DataLoader(data + data, 4) if through == "a loader" else data
    (epoch,) = fit(model, given, method=method, validation=data)
    assert model.class_names == ["ant", "bee", "cow"]
    assert epoch.validation_accuracy == 1 and epoch.loss < 0.6


@pytest.mark.parametrize(
    ("names", "outputs"),
    [("dog eel", 3), ("bee cow", 2), ("ant bee dog", 3), ("ape bat cow bee", 4)],
)
def test_new_classes_replace_a_models_names(names, outputs):
    fit(model := knowing_animals(outputs), named(*names.split()))
    assert model.class_names == names.split()


@pytest.mark.parametrize("names", ["bee cow dog", "ant cows"])
def test_partly_known_classes_are_refused_until_that_is_settled(names):
    model, data = knowing_animals(), named(*names.split())
    with pytest.raises(ValueError, match=r"but not (dog|cows)\. .*class_names = None"):
        fit(model, data)
    model.class_names = None
    fit(model, data)
    assert model.class_names == names.split()


class Streamed(TensorDataset):
    """A subclass may make its samples as they are read."""


FORMS = {
    "pair": lambda x, y: (x, y),
    "subset": lambda x, y: Subset(TensorDataset(x, y) + rk.data.ImageSet(x, y), range(20, 40)),
    "loader": lambda x, y: DataLoader(TensorDataset(x, y), 4),
    "streamed": lambda x, y: DataLoader(Streamed(x, y), 4),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("role", ["data", "validation"])
@pytest.mark.parametrize("fault", ["label", "value"])
def test_a_late_fault_in_the_data_leaves_nothing_behind(form, role, fault, linear, tmp_path):
    def arguments(model):
        options = scheduled(model, partial(in_sequence, milestone=2))
        return dict(model=model, data=(X, Y), method=FastAT(0.1), batch_size=4, **options)

    x, y, steps = X.clone(), Y.clone(), []
    (y if fault == "label" else x)[-1] = 10
    twin, options = copy.deepcopy(linear), arguments(linear)
    options["optimizer"].register_step_post_hook(lambda *_: steps.append(1))
    with pytest.raises(ValueError, match=r"labels span|bounds"):
        fit(out=tmp_path / "run", **options | {role: FORMS[form](x, y)})
    assert not contents(tmp_path) and bool(steps) == (form == "streamed")
    for each in (options | dict(out=tmp_path / "run"), arguments(twin)):
        fit(**each | {role: FORMS[form](X, Y)})
    assert_same_weights(linear, twin)


def test_samples_that_a_loader_never_draws_are_not_checked(linear):
    data = TensorDataset(X, Y.where(Y < 9, -1))
    (epoch,) = fit(linear, DataLoader(data, 4, sampler=SubsetRandomSampler(range(8))))
    assert epoch.images == 8


class Scaled(nn.Module):
    def __init__(self, scale, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.body, self.head = nn.Linear(64, 8).requires_grad_(False), nn.Linear(8, 10)
        self.register_buffer("scale", torch.tensor(scale), persistent=False)
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls += self.training
        return self.head(self.body(x.flatten(1) * self.scale))


def test_a_resume_notices_what_the_run_does_not_train(tmp_path):
    resume = partial(fit, data=(X, Y), out=tmp_path, resume=True)
    resume(first := Scaled(1.0, seed=0))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*other values")
        resume(first), resume(Scaled(1.0, seed=0))
    with pytest.raises(ValueError, match="other values in scale, which no checkpoint holds"):
        resume(Scaled(0.2, seed=0))
    with pytest.warns(UserWarning, match="other values in body.weight, body.bias, which it does"):
        resume(redrawn := Scaled(1.0, seed=1))
    assert_same_weights(redrawn, first)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_buffer_trains_as_a_dense_one(layout, tmp_path):
    class Mixing(nn.Linear):
        def forward(self, x):
            return super().forward((self.links @ x.flatten(1).T).T)

    def losses(links, **options):
        torch.manual_seed(0)
        model = Mixing(64, 10)
        model.register_buffer("links", links, persistent="out" not in options)
        return [epoch.loss for epoch in fit(model, (X, Y), epochs=2, validation=4, **options)]

    sparse, expected = torch.eye(64).to_sparse(layout=layout), pytest.approx(losses(torch.eye(64)))
    assert losses(sparse) == expected and losses(sparse, out=tmp_path) == expected


def test_a_layer_in_eval_mode_stays_frozen_in_later_runs_until_it_is_thawed(batch):
    model = with_batch_norm()
    model[0][1].eval()
    model[2].requires_grad_(False)
    fit(model, batch)
    fit(model := copy.deepcopy(model).requires_grad_(), batch)
    assert not model[0][1].running_mean.any() and model[2].running_mean.any()
    fit(model.train(), batch)
    fit(model, batch)
    assert model[0][1].num_batches_tracked == 2


def test_channels_that_are_last_are_named(resnet):
    with pytest.raises(ValueError, match=r"shape \[8, 8, 1\].*channels seem to be last"):
        fit(resnet, (X.permute(0, 2, 3, 1).numpy(), Y))
