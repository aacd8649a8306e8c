"""Models as users have them: hidden, with any output, mixing samples, or shared by threads."""

import copy
import threading
from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

import robustkernels as rk
from robustkernels.engine.classifier import Classifier, as_logits
from tests.attacks.kit import (
    ALL,
    EPS,
    Options,
    RowwiseNet,
    attacks,
    batch_for,
    conv_net,
    each_attack,
    fooled,
)
from tests.attacks.test_optimum import boundaries, linear

evaluate = partial(rk.evaluate, progress=False)
REGISTRY = {}


class Holder:
    def __init__(self, net):
        self.parts = {"net": net}

    def __call__(self, x):
        return self.predict(x)

    def predict(self, x):
        return self.parts["net"].forward(x)


class Unregistered(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.nets = [net]

    def forward(self, x):
        return self.nets[0](x)


class DropsByItself(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = conv_net()

    def forward(self, x):
        return self.net(functional.dropout(x, 0.5, self.training))


def through_a_global(net):
    REGISTRY["net"] = net
    return lambda x: REGISTRY["net"](x)


HIDERS = {
    "lambda": lambda net: lambda x: net(x),
    "forward in a lambda": lambda net: lambda x: net.forward(x),
    "default": lambda net: lambda x, net=net: net(x),
    "partial": lambda net: partial(lambda m, x: m(x), net),
    "object": Holder,
    "method": lambda net: Holder(net).predict,
    "list in a module": Unregistered,
    "global": through_a_global,
    "computed name": lambda net: partial(
        lambda box, x: getattr(box, "A".lower())(x), SimpleNamespace(a=net)
    ),
    "decorated": lambda net: torch.enable_grad()(lambda x: net(x)),
    "data parallel": nn.DataParallel,
}


@pytest.mark.parametrize("hide", HIDERS.values(), ids=HIDERS)
def test_a_hidden_module_runs_in_eval_mode_and_comes_back_untouched(hide):
    net = DropsByItself().eval()
    x, y = batch_for(net, 6, 3, 6, 6)
    options = Options(fast=False)
    doors = [
        lambda model: attacks.bim(model, x, y, eps=EPS, options=options).tolist(),
        lambda model: evaluate(model, (x, y), eps=0.01, attacks=["fgsm"]).samples,
        lambda model: rk.training.accuracy(model, (x, y)),
    ]
    expected, before = [door(net) for door in doors], copy.deepcopy(net.state_dict())
    hidden = hide(net.train())
    assert [door(hidden) for door in doors] == expected
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in net.modules())


def test_a_dropout_made_inside_the_forward_pass_still_acts():
    with Classifier(lambda x: nn.Dropout()(x)).lent() as classifier:
        assert not classifier(torch.ones(4, 50)).all()


def test_two_threads_share_a_model_whichever_leaves_first():
    net = conv_net()
    x, y = batch_for(net, 6, 3, 6, 6)
    expected, before = attacks.bim(net, x, y, eps=EPS), copy.deepcopy(net.state_dict())
    first_is_in, second_is_in, first_is_out = (threading.Event() for _ in range(3))

    def waiting(tell, hear):
        return lambda x: (tell.set(), hear.wait(20), net(x))[2]

    def first():
        attacks.bim(waiting(first_is_in, second_is_in), x, y, eps=EPS, options=Options(fast=False))
        first_is_out.set()

    net.train()
    (thread := threading.Thread(target=first)).start()
    first_is_in.wait(20)
    found = attacks.bim(
        waiting(second_is_in, first_is_out), x, y, eps=EPS, options=Options(fast=False)
    )
    thread.join()
    assert torch.equal(found, expected) and all(module.training for module in net.modules())
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


Pair = namedtuple("Pair", "aux_logits logits")
OUTPUTS = {
    "attribute": lambda net, x: SimpleNamespace(logits=net(x)),
    "named tuple": lambda net, x: Pair(-net(x), net(x)),
    "dict": lambda net, x: {"features": x, "logits": net(x)},
    "dict of one": lambda net, x: {"anything": net(x)},
    "tuple": lambda net, x: (net(x).sum(), net(x), None, x.view(-1, 5, 6)),
    "1x1 map": lambda net, x: net(x)[..., None, None],
    "softmax": lambda net, x: {"out": (1e3 * net(x)).softmax(1)},
    "mixture": lambda net, x: (net(x).softmax(1) + (2 * net(x)).softmax(1)) / 2,
    "one logit": lambda net, x: net(x).diff()[:, 0],
    "a column": lambda net, x: net(x).diff(),
    "sigmoid": lambda net, x: (1e3 * net(x).diff()).sigmoid().squeeze(1),
    "hidden sigmoid": lambda net, x: (1 + net(x).diff().tanh()) / 2,
    "in place": lambda net, x: net(x.mul_(2).sub_(1).add(1) / 2),
}


@pytest.mark.parametrize("output", OUTPUTS.values(), ids=OUTPUTS)
def test_any_usual_output_gives_the_exact_figure(output):
    net, x, y = linear(2)
    exact, before, model = boundaries(net, x, y, 1).amin(1), x.clone(), partial(output, net)
    eps = float(exact.quantile(0.5))
    report = evaluate(model, (x, y), eps=eps)
    assert report.is_robust() == (exact > eps).tolist() and report.warnings == []
    assert torch.equal(net(attacks.pgd(model, x, y, eps=eps)).argmax(1) == y, exact > eps)
    assert rk.training.accuracy(model, (x, y)) == 1 and torch.equal(x, before)


@pytest.mark.parametrize("convert", [torch.from_numpy, lambda array: array])
def test_numpy_inside_is_attacked_without_gradients(convert):
    net, x, y = linear(2)
    exact = boundaries(net, x, y, 1).amin(1)

    def model(x):
        return convert(x.numpy() @ net.weight.numpy().T + net.bias.numpy())

    report = evaluate(model, (x, y), eps=1.5 * float(exact.max()))
    assert report.robust_accuracy == 0 and "only Square ran" in report.warnings[0]
    with pytest.raises(ValueError, match=r"no gradient.*square"):
        attacks.pgd(model, x, y, eps=EPS)


@pytest.mark.parametrize("end", [lambda z: z, lambda z: z * 1])
def test_logits_that_sum_to_one_are_not_probabilities(end):
    layer = nn.Linear(1, 2).requires_grad_(False)
    layer.weight[:], layer.bias[:] = torch.tensor([[-1.0], [1.0]]), torch.tensor([1.0, 0.0])
    x = torch.rand(4, 1)
    with Classifier(lambda x: end(layer(x))).lent() as classifier:
        assert torch.equal(classifier(x), layer(x))


def test_several_candidates_are_refused_unless_the_model_is_in_training():
    class Auxiliary(nn.Linear):
        def forward(self, x):
            logits = super().forward(x)
            return (x, logits, -logits) if self.training else logits

    model, x = Auxiliary(5, 3), torch.rand(4, 5)
    assert torch.equal(as_logits(model, x)(x), model(x)[1]) and model.training
    with pytest.raises(TypeError, match=r"3 tensors.*model\(x\)\[0\]"):
        attacks.pgd(lambda x: (x, x, x), x, eps=EPS)


@each_attack
def test_arrays_and_columns_of_float_labels(name):
    model = RowwiseNet()
    x, y = batch_for(model, 6, 12)
    assert torch.equal(
        ALL[name](model, x.double().numpy(), y.double().numpy()[:, None]), ALL[name](model, x, y)
    )


@each_attack
@pytest.mark.parametrize("by_position", [False, True])
def test_a_second_input_stays_with_its_sample(name, by_position):
    net, meta, x = RowwiseNet(15), torch.rand(20, 3), torch.rand(20, 12)
    y = net(torch.cat([x, meta], 1)).argmax(1)

    def closure(x):
        return net(torch.cat([x, meta[: len(x)] if by_position else meta], 1))

    x_adv = ALL[name](closure, x, y)
    if name in ("fgsm", "bim", "fab", "deepfool"):
        joined = ALL[name](net, torch.cat([x, meta], 1), y, mask=torch.arange(15) < 12)
        torch.testing.assert_close(x_adv, joined[:, :12], atol=1e-4, rtol=0)
    assert fooled(name, closure, x_adv, y).any()
    with pytest.raises(ValueError, match=r"subsets.*mask="):
        evaluate(closure, (x, y), eps=EPS)


@pytest.mark.parametrize(
    "mix", [lambda x: x - 1e-4 * x.mean(), nn.BatchNorm1d(12, track_running_stats=False)]
)
@pytest.mark.parametrize("attacks", [None, ["bim"]])
def test_a_model_that_mixes_its_samples_is_scored_in_whole_batches(mix, attacks):
    net = RowwiseNet()
    model, x = lambda x: net(mix(x)), torch.rand(20, 12)

    def predicted(x):
        return torch.cat([model(batch).argmax(1) for batch in x.split(8)])

    y = predicted(x)
    report = evaluate(model, (x, y), eps=0.02, batch_size=8, attacks=attacks, keep_examples=True)
    assert report.clean_accuracy == 1 and 0 < report.robust_accuracy < 1
    assert report.is_robust() == (predicted(report.adversarial) == y).tolist()
    assert (report.adversarial - x).abs().max() <= 0.02
    assert [warning.split(":")[0] for warning in report.warnings] == ["Mixed batches"]
    with pytest.raises(ValueError, match=r"rest of its batch.*batch_size=1"):
        evaluate(model, (x, y), eps="minimal")


@pytest.mark.parametrize("name", ["bim", "pgd", "apgd", "square"])
def test_a_loss_may_hold_data_for_each_sample(name):
    model = conv_net()
    x, y = batch_for(model, 40, 3, 6, 6)
    held, plain = (
        functional.one_hot(y, 4).float(),
        partial(functional.cross_entropy, reduction="none"),
    )
    found = ALL[name](model, x, y, eps=0.02, loss=lambda logits, _: plain(logits, held))
    assert (found == ALL[name](model, x, y, eps=0.02, loss=plain)).float().mean() > 0.99


@pytest.mark.parametrize("name", ["evaluate", "bim", "apgd", "square"])
def test_slack_discards_no_success_in_bfloat16(name):
    model, x, _ = linear(10)
    model.weight *= 20
    model.bias.mul_(20).add_(30)
    model, x = model.bfloat16(), (0.5 + 0.1 * torch.randn(60, 30)).bfloat16()
    y, was_fooled = model(x).argmax(1), torch.zeros(60, dtype=torch.bool)

    def watched(rows):
        """Notes every success that any attack comes across within the ball."""
        logits, gaps = model(rows), (rows.detach().float()[:, None] - x.float()).abs().amax(2)
        was_fooled.logical_or_(((gaps <= 1 / 128) & (logits.argmax(1)[:, None] != y)).any(0))
        return logits

    settings = {"eps": 1 / 128, "options": Options(fast=False)}
    if name == "evaluate":
        is_robust = torch.tensor(evaluate(watched, (x, y), **settings).is_robust())
    else:
        is_robust = model(ALL[name](watched, x, y, **settings)).argmax(1) == y
    assert 5 < was_fooled.sum() < 55 and not (was_fooled & is_robust).any()


def test_a_nan_inside_the_ball_fools_the_model():
    net, x, y = linear(3)
    x[:, 0] = 0

    def model(x):
        return net(x) + 1e3 * functional.one_hot(y[:1], 3) + 0 * (0.02 - x[:, :1]).sqrt()

    report = evaluate(model, (x, y[:1].expand(12)), eps=0.05)
    assert (report.clean_accuracy, report.robust_accuracy) == (1, 0)
    assert set(report.samples.adversarial_prediction) == {-1}


def test_the_divergence_moves_images_whose_logits_round_to_the_clean_ones():
    model, x, y = linear(4)
    model.bias += 100
    with torch.autocast("cpu", torch.bfloat16):
        x_adv = rk.training.PGD(0.03, loss="kl")(model, x, y)
    assert (x_adv - x).abs().amax(1).min() > 0.029


def test_the_user_can_ask_about_the_fast_copy():
    model = conv_net()
    x, y = batch_for(model, 64, 3, 6, 6)
    attacks.pgd(model, x, y, eps=EPS, steps=100)
    assert attacks.fast_copy_status().used
    report = evaluate(
        model, (x[:2], y[:2]), eps=1e-4, attacks=["fgsm"], options=Options(fast=False)
    )
    assert report.settings["fast_copy"] == str(attacks.fast_copy_status())
    assert not attacks.fast_copy_status().used and "fast=False" in report.settings["fast_copy"]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_frozen_torchscript_and_a_module_behind_getattr():
    net, x, y = linear(3)
    frozen, space = torch.jit.freeze(torch.jit.script(net.eval())), SimpleNamespace(d=nn.Dropout())
    name = "d"
    found = rk.attacks.bim(lambda x: frozen(getattr(space, name).forward(x)), x, y, eps=0.01)
    torch.testing.assert_close(found, rk.attacks.bim(net, x, y, eps=0.01))
    assert space.d.training


def test_mixing_that_few_samples_hide_is_found():
    net, x, y = linear(3)
    x[5] *= 1.5

    def model(x):
        return net(x / x.max().item())

    assert "Mixed batches" in evaluate(model, (x, y), eps=0.01, attacks=["fgsm"]).warnings[0]
    with pytest.warns(UserWarning, match="rest of its batch"):
        rk.training.accuracy(model, (x, y))
