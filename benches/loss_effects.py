"""Shows on MNIST that each term of the losses does its job: python benches/loss_effects.py DIR

Runs that are compared share their seed, and so their first weights and their batches.
"""

import argparse
from functools import partial

import torch

import robustkernels as rk
from robustkernels.models import logits_and_features
from robustkernels.reproduction.demo.comparison import DEMOS, Trainer, score

DEMO = DEMOS["mnist"]


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(setting, effect):
    print()
    print_row("Model", setting, effect, "Clean %", "PGD-20 %", "PGD-50 x 3 %")
    print_row(*["---"] * 6)


def accuracies(model, test):
    result = score(model, test, DEMO.eps)
    # A model trained on one-step attacks can hide its gradients from a short attack.
    longer = partial(
        rk.attacks.pgd,
        eps=DEMO.eps,
        steps=50,
        step_size=DEMO.eps / 10,
        restarts=3,
        stop_on_success=True,
        generator=torch.Generator().manual_seed(0),
    )
    fractions = result.clean, result.robust, rk.training.accuracy(model, test, attack=longer)
    return [f"{100 * fraction:.1f}" for fraction in fractions]


def diversity_table(trainer, test):
    print_header("mu", "Held-out log-det")
    for mu in (0, 0.01, 0.5):
        model = trainer.multi_exit(mu=mu)
        with torch.no_grad():
            log_det = rk.logdet_diversity(model.branches(test.images), test.labels)
        print_row("multi-exit", mu, f"{log_det:.2f}", *accuracies(model, test))


def bottleneck_table(trainer, test):
    print_header("beta", "Held-out feature KL")
    teacher = trainer.plain()
    print_row("plain (the teacher)", "", "", *accuracies(teacher, test))
    for beta in (0, 0.001, 1):
        student = trainer.student(teacher, beta=beta)
        with torch.no_grad():
            features = [logits_and_features(model, test.images)[1] for model in (student, teacher)]
        print_row("student", beta, f"{rk.feature_kl(*features):.3f}", *accuracies(student, test))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="the folder that holds MNIST")
    parser.add_argument("--train-images", type=int, default=20_000)
    parser.add_argument("--test-images", type=int, default=1_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    mnist = rk.data.load_mnist(arguments.folder)
    train = rk.data.ImageSet(*mnist.train[: arguments.train_images])
    test = rk.data.ImageSet(*mnist.test[: arguments.test_images])
    trainer = Trainer(train, DEMO, arguments.seed, progress=False)
    print(rk.build_info())
    diversity_table(trainer, test)
    bottleneck_table(trainer, test)


if __name__ == "__main__":
    main()
