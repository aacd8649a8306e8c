"""Random and masked models beside pyautoattack, and the minimal curve beside single radii."""

import logging
import time
from functools import partial

import torch
from torch import nn

import robustkernels as rk
from benches.evaluation.cases import outside_module, parser

evaluate = partial(rk.evaluate, progress=False)


def timed(function):
    started = time.process_time()
    return function(), time.process_time() - started


def pyautoattack(model, x, y, eps, version):
    from pyautoattack import AutoAttack

    logging.disable(logging.CRITICAL)
    protocol = AutoAttack(model, eps=eps, norm="Linf", version=version, seed=0)
    return protocol.run_standard_evaluation(x, y, batch_size=len(x))[0]


def digits_network(activation, noise=0.0):
    """Returns 200 test images too."""
    train, test = rk.data.load_digits()
    torch.manual_seed(2)
    layers = nn.Linear(64, 128), activation, nn.Linear(128, 64), activation, nn.Linear(64, 10)
    network = nn.Sequential(nn.Flatten(), *layers)
    augment = dict(augment=lambda x: x + noise * torch.randn_like(x))
    rk.fit(network, train, epochs=15, lr=5e-3, validation=None, progress=False, **augment)
    return network, *test[:200]


def random_model(_):
    """Both sides' examples are scored on the same 1,000 fresh draws."""
    network, x, y = digits_network(nn.ReLU(), noise=0.25)

    def model(x):
        return network(x + 0.25 * torch.randn_like(x))

    @torch.no_grad()
    def expected(examples):
        torch.manual_seed(1)
        return sum((model(examples).argmax(1) == y).double().mean() for _ in range(1000)) / 1000

    for eps in (0.05, 0.1):
        report, ours = timed(partial(evaluate, model, (x, y), eps=eps, keep_examples=True))
        examples, theirs = timed(partial(pyautoattack, model, x, y, eps, "rand"))
        print(
            f"noise 0.25, eps {eps}: reported {report.robust_accuracy:.1%}; our examples leave "
            f"{expected(report.adversarial):.1%} ({ours:.1f} s), pyautoattack's "
            f"{expected(examples):.1%} ({theirs:.1f} s)"
        )


class Winners(nn.Module):
    def __init__(self, share):
        super().__init__()
        self.share = share

    def forward(self, z):
        return z * (z >= z.topk(int(self.share * z.shape[1])).values[:, -1:])


def winners_take_all(_):
    for share in (0.1, 0.3, 0.5):
        model, x, y = digits_network(Winners(share))
        report, ours = timed(partial(evaluate, model, (x, y), eps=0.05))
        examples, theirs = timed(partial(pyautoattack, model, x, y, 0.05, "standard"))
        left = int((model(examples).argmax(1) == y).sum())
        print(
            f"winners {share}: {sum(report.is_robust())} of 200 ({ours:.0f} s), "
            f"pyautoattack {left} ({theirs:.0f} s)"
        )


def minimal(folders):
    zoo = outside_module(folders.zoo, "zoo")
    for name, data, norm in (
        ("mnist_cnn_a_adv", "mnist", "linf"),
        ("cifar10_cnn_a_adv", "cifar10", "linf"),
        ("cifar10_cnn_a_adv", "cifar10", "l2"),
        ("mnist_conv_small_nat", "mnist", "l2"),
    ):
        run = partial(
            evaluate, zoo.load(name), rk.data.load_named(data, folders.data).test[:100], norm=norm
        )
        report, seconds = timed(partial(run, eps="minimal"))
        distances = torch.tensor([d for d in report.samples.distance if d])
        radii = distances.quantile(torch.linspace(0.1, 0.9, 5)).tolist()
        singles, single_seconds = timed(
            lambda run=run, radii=radii: [run(eps=eps) for eps in radii]
        )
        gaps = [round(100 * (report.accuracy_at(one.eps) - one.robust_accuracy)) for one in singles]
        print(
            f"{name}, {norm}: {seconds:.1f} s, {single_seconds / 5:.1f} s a radius; "
            f"points above: {gaps}"
        )


CASES = {"random": random_model, "winners": winners_take_all, "minimal": minimal}

if __name__ == "__main__":
    arguments = parser(__doc__, CASES).parse_args()
    torch.set_num_threads(1)
    for case in arguments.cases:
        CASES[case](arguments)
