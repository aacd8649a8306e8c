import gc
from functools import partial

import pytest
import torch
from torch import nn

import robustkernels as rk
from tests.attacks.kit import ALL, EPS, Options, RowwiseNet, batch_for, conv_net, randomised
from tests.second_device.graphs import Graph
from tests.second_device.memory import DEVICE

ATTACKS = ALL | {
    "apgd": partial(rk.attacks.apgd, eps=EPS, steps=10, loss="dlr", rivals=2),
    "fmn": partial(rk.attacks.fmn, steps=10),
    "square": partial(rk.attacks.square, eps=EPS, queries=20),
    "square_l2": partial(rk.attacks.square, eps=0.3, queries=20, norm="l2"),
    "apgd_l1": partial(rk.attacks.apgd, eps=0.5, steps=10, norm="l1"),
    "apgd_l0": partial(rk.attacks.apgd, eps=1, steps=10, norm="l0"),
    "fmn_l1": partial(rk.attacks.fmn, steps=10, norm="l1"),
    "square_l0": partial(rk.attacks.square, eps=1, queries=20, norm="l0"),
    "carlini_wagner": partial(rk.attacks.carlini_wagner, steps=12, search_steps=2, lr=0.1),
    "ead": partial(rk.attacks.ead, steps=12, search_steps=2, c=1.0),
}
THREAT = dict(bounds=([0, 0, 0], [1, 1, 2]), mask=torch.eye(6), scale=[1, 2, 0.5], levels=256)


def attacked(attack, model, x, y, device, **options):
    torch.manual_seed(1)
    x_adv = attack(model.to(device), x.to(device), y.to(device), options=Options(**options))
    assert x_adv.device.type == torch.device(device).type
    return x_adv.cpu()


@pytest.mark.parametrize("name", ATTACKS)
def test_an_attack_gives_the_cpus_examples_with_replay_and_without(name):
    model = RowwiseNet()
    x, y = batch_for(model, 12, 12)
    run = partial(attacked, ATTACKS[name], model, x, y)
    expected = run("cpu", poll_interval=8)
    assert not torch.equal(expected, x)
    assert torch.equal(run(DEVICE), expected)
    assert torch.equal(run(DEVICE, replay=True), expected)
    assert Graph.captures or name == "fgsm"


@pytest.mark.parametrize("name", ["pgd", "apgd", "square"])
def test_a_threat_model_may_be_given_on_the_host(name):
    model = conv_net()
    x, y = batch_for(model, 8, 3, 6, 6)
    run = partial(attacked, partial(ATTACKS[name], **THREAT), model, x, y)
    torch.testing.assert_close(run(DEVICE, replay=True), run("cpu", poll_interval=8))


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["apgd", "deepfool"])
def test_replay_changes_nothing_in_a_half_type(name, precision):
    model = conv_net()
    run = partial(attacked, ATTACKS[name], model, *batch_for(model, 8, 3, 6, 6), DEVICE)
    assert torch.equal(run(precision=precision, replay=True), run(precision=precision))


def test_the_fast_copy_runs_there_and_is_replayed():
    model = conv_net()
    attack = partial(rk.attacks.pgd, eps=EPS, steps=40)
    run = partial(attacked, attack, model, *batch_for(model, 8, 3, 6, 6), DEVICE)
    replayed = run(replay=True)
    assert rk.attacks.fast_copy_status().used and Graph.captures == 1
    torch.testing.assert_close(replayed, run(fast=False))


def test_no_graph_waits_for_the_garbage_collector():
    model = RowwiseNet()
    gc.collect()
    gc.disable()
    try:
        attacked(ATTACKS["apgd"], model, *batch_for(model, 12, 12), DEVICE, replay=True)
        assert Graph.captures and not Graph.alive
    finally:
        gc.enable()


def sturdy_model_and_batch():
    """No attack succeeds, so every step is taken."""
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 4))
    model[-1].bias.data[0] = 100
    return model.to(DEVICE), torch.rand(8, 3, 6, 6, device=DEVICE), [0] * 8


def costs_of_a_step(stand_in, attack, length, **options):
    """Waits and launches, from the difference between a long run and a short one."""
    model, x, y = sturdy_model_and_batch()
    totals = []
    for count in (40, 120):
        with stand_in.counting() as costs:
            attack(model, x, y, eps=EPS, options=Options(fast=False, **options), **{length: count})
        totals.append((costs.waits.total(), costs.launches.total()))
    return [(long - short) / 80 for short, long in zip(*totals, strict=True)]


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("name, length", [("apgd", "steps"), ("square", "queries")])
def test_a_step_takes_six_operations_beside_the_models(stand_in, name, length, norm):
    model, x, _ = sturdy_model_and_batch()
    with stand_in.counting() as own:
        logits = model(x.requires_grad_())
        if name == "apgd":
            torch.autograd.grad(logits, x, logits)
    attack = partial(getattr(rk.attacks, name), norm=norm)
    waits, launches = costs_of_a_step(stand_in, attack, length)
    assert waits < 1 / 7 and launches - own.launches.total() <= 6
    _, launches = costs_of_a_step(stand_in, attack, length, replay=True)
    assert launches <= 1 + 7  # The graph, and two copies in place of the loss.


def test_a_multi_exit_model_gets_its_fast_copy_under_bfloat16():
    """Its output is float32 all the same, which once set the tolerance of the copy's check."""
    x = torch.rand(8, 3, 8, 8)
    model = rk.models.MultiExit(rk.models.CifarResNet(8, width=4), ["layer1", "layer3"], 10, x)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        model = randomised(model).to(DEVICE)
        rk.attacks.pgd(model, x.to(DEVICE), eps=EPS, steps=40, options=Options(replay=True))
    assert rk.attacks.fast_copy_status().used
