import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import robustkernels as rk
from robustkernels import training
from robustkernels.training import PGD, TRADES, CrossEntropy, Diversity, Standard
from tests.training.kit import METHODS, make_ensemble


def darken(model, x, y):
    return 0.8 * x


@pytest.mark.parametrize("name", METHODS)
def test_every_method_moves_every_weight_with_all_the_options_on(name, batch, device):
    make_model, make_method = METHODS[name]
    model, method = make_model().to(device), make_method(awp=0.01)
    method.prepare(model)
    before = copy.deepcopy(model).state_dict()
    options = dict(ema=0.5, precision=torch.bfloat16, augment=rk.data.Augment(shift=1))
    (epoch,) = rk.fit(model, batch, method=method, epochs=1, progress=False, **options)
    assert epoch.images == 32
    assert all(not torch.equal(weight, before[key]) for key, weight in model.named_parameters())


def test_the_clean_loss_is_added_by_its_weight(resnet, batch):
    x, y = batch
    clean, attacked = F.cross_entropy(resnet(x), y), F.cross_entropy(resnet(0.8 * x), y)
    for weight in (0, 0.5):
        (loss,) = Standard(attack=darken, clean_weight=weight).losses(resnet, x, y)
        assert_close(loss, attacked + weight * clean)


def test_adversarial_diversity_adds_both_batches(multi_exit, batch):
    x, y = batch
    (loss,) = training.EnsembleDiversity(attack=darken).losses(multi_exit, x, y)
    each = [rk.reference.ensemble_diversity_loss(multi_exit.branches(z), y) for z in (x, 0.8 * x)]
    assert_close(loss, sum(each))


def test_adp_has_its_papers_settings(batch):
    model, (x, y) = make_ensemble(), batch
    (loss,) = training.ADP().losses(model, x, y)
    settings = dict(gamma=2, mu=0.5, output_weight=0)
    assert_close(loss, rk.reference.ensemble_diversity_loss(model.branches(x), y, **settings))


@pytest.mark.parametrize("loss", [CrossEntropy(), Diversity()])
def test_trades_has_the_gradient_of_its_definition(loss, multi_exit, batch):
    model, x, y = multi_exit.double(), batch[0].double(), batch[1]
    (found,) = TRADES(attack=darken, loss=loss).losses(model, x, y)
    clean, attacked = model(x).log_softmax(1), model(0.8 * x).log_softmax(1)
    expected = 6 * F.kl_div(attacked, clean, log_target=True, reduction="batchmean")
    if loss == Diversity():
        expected = expected + rk.reference.ensemble_diversity_loss(model.branches(x), y)
    else:
        expected = expected + F.nll_loss(clean, y)
    assert_close(*(torch.autograd.grad(v, list(model.parameters())) for v in (found, expected)))


def test_each_method_has_its_papers_attack():
    assert TRADES(0.2).attack == PGD(0.2, steps=10, loss="kl")
    assert training.PGDAT().attack == PGD(8 / 255, steps=10)
    assert training.FastAT(0.2).attack == training.FastStep(0.2)
    assert training.ADT(0.2, samples=3).attack == training.Distributional(0.2, samples=3)


def test_feature_scatter_leaves_the_label_half_its_weight(resnet, batch):
    x, y = batch
    (loss,) = training.FeatureScatter().against(darken).losses(resnet, x, y)
    target = torch.where(F.one_hot(y, 10) == 1, 0.5, 0.5 / 9)
    assert_close(loss, F.cross_entropy(resnet(0.8 * x), target))
    with pytest.raises(ValueError, match="with 2 classes"):
        CrossEntropy(0.5)(torch.zeros(32, 2), y % 2)


def test_weight_perturbation_updates_with_the_gradient_at_the_worst_weights(resnet, batch):
    model, x, y = resnet.double(), batch[0].double(), batch[1]
    moved, start = copy.deepcopy(model), copy.deepcopy(model)
    loss = Standard(awp=0.01).step(model, torch.optim.SGD(model.parameters(), 0.1), x, y)

    plain = F.cross_entropy(moved(x), y)
    plain.backward()
    for weight in moved.parameters():
        if weight.dim() > 1:
            weight.data += 0.01 * weight.data.norm() * weight.grad / weight.grad.norm()
    slopes = torch.autograd.grad(F.cross_entropy(moved(x), y), list(moved.parameters()))
    expected = [w - 0.1 * slope for w, slope in zip(start.parameters(), slopes, strict=True)]
    assert_close(list(model.parameters()), expected)
    assert loss > plain and model.stem[1].num_batches_tracked == 1


@pytest.mark.parametrize("name", ["trades on exits", "ib"])
def test_a_compiled_method_takes_the_same_steps(name, batch):
    def train(is_compiled):
        make_model, make_method = METHODS[name]
        model, method = make_model(), make_method().against(darken)
        method = method.compiled(backend=backend) if is_compiled else method
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        return [method.step(model, optimizer, *batch) for _ in range(2)], model.state_dict()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    graphs = []
    assert_close(train(True), train(False))
    assert 1 <= len(graphs) <= 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Standard(attack=PGD), "attack must be like"),
        (lambda: Standard(loss=torch.nn.CrossEntropyLoss), "loss must be like"),
        (lambda: Standard(awp=-1), "awp must be finite"),
        (lambda: TRADES(beta=-1), "beta must be finite"),
        (lambda: TRADES(0.3, steps=3, attack=PGD(0.1)), "set eps, steps on that attack"),
        (lambda: CrossEntropy(1.0), "smoothing must be in"),
    ],
)
def test_a_bad_setting_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_soft_labels_are_refused(resnet, batch):
    with pytest.raises(TypeError, match="must be class indices"):
        next(Standard().losses(resnet, batch[0], F.one_hot(batch[1], 10).float()))


def test_trades_trains_the_exits_of_a_compiled_model(multi_exit, batch):
    method = training.TRADES(0.1, steps=1, loss=training.Diversity())
    models = torch.compile(multi_exit, backend="aot_eager"), copy.deepcopy(multi_exit)
    for model in models:
        torch.manual_seed(0)
        method.step(model, torch.optim.SGD(model.parameters(), 0.1), *batch)
    torch.testing.assert_close(multi_exit.state_dict(), models[1].state_dict())
