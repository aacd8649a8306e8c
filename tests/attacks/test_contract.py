"""What every attack promises."""

import copy
import math

import pytest
import torch

from tests.attacks.kit import (
    ALL,
    BUDGETED,
    EPS,
    MINIMAL,
    RANDOM,
    Options,
    RowwiseNet,
    attacks,
    batch_for,
    conv_net,
    each_attack,
    fooled,
)


def test_the_contract_covers_every_attack():
    assert set(ALL) == set(attacks.ATTACKS)


def assert_valid(name, model, x_adv, x, y, lower=0, upper=1):
    assert (x_adv.shape, x_adv.dtype, x_adv.requires_grad) == (x.shape, x.dtype, False)
    assert ((x_adv >= lower) & (x_adv <= upper)).all()
    change = (x_adv.double() - x.double()).reshape(len(x), -1)
    assert change.any()
    if name in BUDGETED:
        assert change.norm(p=2 if name == "mim" else math.inf, dim=1).max() <= EPS + 1e-6
        return
    singly = torch.cat(
        [fooled(name, model, *pair) for pair in zip(x_adv.split(1), y.split(1), strict=True)]
    )
    assert torch.equal(singly, change.any(1))
    assert torch.equal(fooled(name, model, x_adv, y), singly)


@each_attack
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_result_is_in_the_ball_or_fools_the_model(device, name, dtype):
    model = conv_net().to(device, dtype)
    x, y = batch_for(model, 8, 3, 6, 6)
    before = x.clone()
    x_adv = ALL[name](model, x, y)
    assert_valid(name, model, x_adv, x, y)
    assert torch.equal(x, before)
    assert name in BUDGETED or fooled(name, model, x_adv, y).sum() >= 7


@each_attack
def test_mask_and_channel_bounds(device, name):
    model = conv_net().to(device)
    lower, upper = torch.tensor([[-1.0, 0.2, 0.5], [2.0, 0.8, 0.5]], device=device)[..., None, None]
    x = lower + (upper - lower) * torch.rand(8, 3, 6, 6, device=device)
    y, mask = model(x).argmax(1), torch.rand(8, 1, 6, 6, device=device) < 0.7
    x_adv = ALL[name](model, x, y, bounds=(lower.flatten().tolist(), upper), mask=mask)
    assert_valid(name, model, x_adv, x, y, lower, upper)
    assert not ((x_adv != x) & ~mask).any()


each_unbounded = pytest.mark.parametrize("name", [name for name in ALL if name != "sigma_zero"])


@each_unbounded
@pytest.mark.parametrize("shape", [(12,), (2, 6), (1, 2, 3, 2)])
def test_any_rank_without_bounds(name, shape):
    model = RowwiseNet()
    x = 3 * torch.randn(8, *shape)
    y = model(x).argmax(1)
    assert_valid(name, model, ALL[name](model, x, y, bounds=None), x, y, -math.inf, math.inf)


@each_unbounded
def test_one_sided_bounds(name):
    model = RowwiseNet()
    x = torch.randn(8, 12).relu()
    y = model(x).argmax(1)
    assert_valid(name, model, ALL[name](model, x, y, bounds=(0, None)), x, y, 0, math.inf)


def test_one_number_per_sample():
    def model(x):
        return torch.stack([x - 0.5, 0.5 - x], dim=1)

    x = torch.tensor([0.2, 0.9])
    torch.testing.assert_close(attacks.fgsm(model, x, eps=0.1), torch.tensor([0.3, 0.8]))
    assert attacks.deepfool(model, x).sub(0.5).abs().max() < 0.01


@each_attack
def test_empty_batch_and_strided_input(name):
    model = conv_net()
    x, y = batch_for(model, 4, 3, 6, 6)
    assert ALL[name](model, x[:0], y[:0]).shape == (0, 3, 6, 6)
    strided = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    assert torch.equal(ALL[name](model, strided, y.int()), ALL[name](model, x, y))
    assert strided.grad is None


@pytest.mark.parametrize("name", MINIMAL)
def test_failure_and_prior_success_return_the_clean_input(name):
    net = RowwiseNet()
    x, y = torch.rand(4, 12), torch.tensor([0, 0, 3, 1])

    def unbeatable(x):
        return net(x) + torch.tensor([1e3, 0, 0, 0])

    x_adv = ALL[name](unbeatable, x, y)
    assert torch.equal(x_adv, x) and x_adv.data_ptr() != x.data_ptr()


@pytest.mark.parametrize("name", [name for name in ALL if name not in RANDOM])
def test_sample_does_not_depend_on_its_batch(name):
    model = RowwiseNet()
    x, y = batch_for(model, 40, 12)
    together = ALL[name](model, x, y)
    for i in (0, 17, 39):
        assert torch.equal(ALL[name](model, x[i : i + 1], y[i : i + 1])[0], together[i])


def test_restarts_do_not_depend_on_when_other_samples_finish():
    model = RowwiseNet()
    x, y = batch_for(model, 40, 12)
    wrong = torch.cat([(y[:20] + 1) % 4, y[20:]])
    first, second = (ALL["pgd"](model, x, each, stop_on_success=True) for each in (y, wrong))
    assert torch.equal(first[20:], second[20:])


@each_attack
def test_looking_for_finished_samples_less_often_changes_nothing(name):
    model = RowwiseNet()
    x, y = batch_for(model, 20, 12)
    seldom = ALL[name](model, x, y, options=Options(poll_interval=5))
    assert torch.equal(seldom, ALL[name](model, x, y))


def assert_as_strong(name, model, variant, x, y):
    plain, other = ALL[name](model, x, y), ALL[name](variant, x, y)
    hits, other_hits = fooled(name, model, plain, y), fooled(name, model, other, y)
    assert hits.any() and other_hits.sum() >= hits.sum() - 1
    if name in MINIMAL:
        sizes = [(each - x)[hits & other_hits].norm(dim=1).mean() for each in (plain, other)]
        assert sizes[1] <= 1.05 * sizes[0]


@each_attack
def test_scaled_logits_do_not_weaken_it(name):
    model = RowwiseNet()
    x, y = batch_for(model, 32, 12)
    assert_as_strong(name, model, lambda x: 1000 * model(x), x, y)


@pytest.mark.parametrize("name", ["carlini_wagner", "ead"])
def test_a_given_c_is_only_where_the_search_starts(name):
    model = RowwiseNet()
    x, y = batch_for(model, 16, 12)
    plain, scaled = (ALL[name](f, x, y, c=1.0) - x for f in (model, lambda x: 1000 * model(x)))
    assert scaled.norm(dim=1).mean() <= 1.1 * plain.norm(dim=1).mean()


@each_attack
def test_probabilities_are_attacked_as_their_logits(name):
    net = RowwiseNet()
    x, y = batch_for(net, 8, 12)
    expected = ALL[name](lambda x: 1000 * net(x), x, y)
    assert torch.equal(ALL[name](lambda x: (1000 * net(x)).softmax(1), x, y), expected)


@each_attack
def test_a_mixture_of_probabilities_is_attacked_at_full_strength(name):
    net = RowwiseNet()
    x, y = batch_for(net, 16, 12)
    assert_as_strong(name, net, lambda x: (net(x).softmax(1) + net(x).softmax(1)) / 2, x, y)


def snapshot(model):
    return {
        "values": copy.deepcopy(model.state_dict()),
        "buffers": [(id(buffer), buffer._version) for buffer in model.buffers()],
        "modes": [module.training for module in model.modules()],
        "flags": [(p.requires_grad, p.grad is None, p._version) for p in model.parameters()],
        "layouts": [p.stride() for p in model.parameters()],
        "gradient": model[0].weight.grad.clone(),
    }


@each_attack
@pytest.mark.parametrize("eval_mode", [True, False])
@pytest.mark.parametrize("fails", [False, True])
def test_model_comes_back_untouched(name, eval_mode, fails):
    model = conv_net()
    x, y = batch_for(model, 8, 3, 6, 6)
    model.train()[3].eval()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    model[5].bias.requires_grad_(False)
    pending, before = model(x).sum(), snapshot(model)
    if fails:
        model[5].register_forward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            ALL[name](model, x, y, options=Options(eval_mode=eval_mode))
    else:
        ALL[name](model, x, y, options=Options(eval_mode=eval_mode))
    torch.testing.assert_close(snapshot(model), before, rtol=0, atol=0)
    pending.backward()
    assert model[5].weight.grad is not None


def test_eval_mode_is_the_default_and_can_be_declined():
    model = conv_net()
    x, y = batch_for(model, 8, 3, 6, 6)
    in_eval = attacks.fgsm(model, x, y, eps=EPS)
    model.train()[3].eval()
    assert torch.equal(attacks.fgsm(model, x, y, eps=EPS), in_eval)
    assert torch.equal(attacks.fgsm(model.forward, x, y, eps=EPS), in_eval)
    assert not torch.equal(attacks.fgsm(model, x, y, eps=EPS, options=Options(False)), in_eval)


@each_attack
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_works_without_grad_mode(name, mode):
    model = conv_net()
    x, y = batch_for(model, 4, 3, 6, 6)
    expected = ALL[name](model, x, y)
    with mode():
        assert torch.equal(ALL[name](model, x.clone(), y.clone()), expected)
        assert not torch.is_grad_enabled()


@each_attack
def test_global_generator_is_left_alone(name):
    model = conv_net()
    x, y = batch_for(model, 4, 3, 6, 6)
    before = torch.get_rng_state()
    ALL[name](model, x, y)
    assert torch.equal(torch.get_rng_state(), before)


def test_without_a_generator_each_start_differs():
    model = RowwiseNet()
    x, _ = batch_for(model, 4, 12)
    assert not torch.equal(*(attacks.pgd(model, x, eps=EPS, steps=0) for _ in range(2)))


@pytest.mark.parametrize("name", [name for name in ALL if name != "jsma"])
def test_labels_default_to_the_predictions(name):
    model = RowwiseNet()
    x, y = batch_for(model, 4, 12)
    assert torch.equal(ALL[name](model, x, None), ALL[name](model, x, y))


@each_attack
def test_nan_gradients_do_not_reach_the_result(name):
    net = RowwiseNet()

    def model(x):
        return net(x + 0 * x.sqrt())

    x = torch.rand(8, 12)
    x[:, 0] = 0
    y = model(x).argmax(1)
    assert_valid(name, model, ALL[name](model, x, y), x, y)


def test_training_under_the_same_autocast_still_gets_its_gradients():
    model = conv_net()
    x, _ = batch_for(model, 4, 3, 6, 6)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(attacks.fgsm(model, x, eps=EPS)).sum()
    loss.backward()
    assert all(weight.grad is not None for weight in model.parameters())
