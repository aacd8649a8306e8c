"""Tries to beat the default schedule on models that it was not tuned on, on one thread.

Three seeds show the schedule's noise. AutoAttack then attacks what the first seed left robust.
"""

import time
from functools import partial

import torch
from torch import nn

import robustkernels as rk
from benches.evaluation.cases import outside_module, parser

SEEDS = 3


def published(name, images, folders):
    source = outside_module(folders.zoo, "published")
    normalize = rk.models.Normalize(source.MEAN[name], source.STD[name])
    model = nn.Sequential(normalize, getattr(source, name)())
    rk.models.load_weights(model, folders.zoo / f"cifar10_{name}.pth")
    return model.eval(), *rk.data.load_cifar10(folders.data).test[:images], 2 / 255


def pretrained(name, keywords, folders):
    """Crops of scikit-learn's two photos, model-labelled, at their median distance by FMN."""
    import timm
    from sklearn.datasets import load_sample_images

    network = timm.create_model(name, pretrained=True, **keywords)
    config = network.pretrained_cfg
    model = nn.Sequential(rk.models.Normalize(config["mean"], config["std"]), network).eval()
    photos = torch.stack([torch.tensor(photo) for photo in load_sample_images().images])
    photos = nn.functional.avg_pool2d(photos.permute(0, 3, 1, 2) / 255, 2)
    x = photos.unfold(2, 96, 96).unfold(3, 96, 96).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)
    with torch.no_grad():
        y = model(x).argmax(1)
    distances = (rk.attacks.fmn(model, x, y, norm="linf", steps=30) - x).abs().flatten(1).amax(1)
    return model, x, y, 0.98 * float(distances.median())


def trained(kind, folders):
    """One short run on MNIST."""
    train, test = rk.data.load_mnist(folders.data)
    torch.manual_seed(0)
    model = rk.models.build_named("small-cnn", (1, 28, 28), 10, members=3 if kind == "adp" else 1)
    if kind == "exits":
        backbone, taps = rk.models.SmallCNN(), ["layer1", "layer2"]
        model = rk.models.MultiExit(
            backbone, taps, 10, train.images[:1], pyramid_width=16, exit_width=32
        )
    for stage in model.modules() if kind == "silu" else ():
        if isinstance(stage, nn.Sequential):
            stage[-1] = nn.SiLU()
    attack = rk.training.FastStep(0.1)
    make = dict(adp=rk.training.ADP, exits=rk.training.EnsembleDiversity, silu=rk.training.Standard)
    path = folders.trained / f"mnist_{kind}.safetensors"
    if not path.exists():
        method = make[kind](attack=attack, clean_weight=0)
        rk.fit(
            model,
            train[:20_000],
            method=method,
            epochs=1,
            lr=5e-3,
            batch_size=64,
            validation=None,
            progress=False,
        )
        rk.models.save_checkpoint(model, path)
    return rk.models.load_weights(model, path).eval(), *test[:100], 0.1 if kind == "exits" else 0.18


CASES = {
    "resnet4b_adv": partial(published, "resnet4b_adv", 200),
    "resnet20_pgd": partial(published, "resnet20_pgd", 40),
    **{kind: partial(trained, kind) for kind in ("silu", "adp", "exits")},
    "resnet18": partial(pretrained, "resnet18.a1_in1k", {}),
    "vit_tiny": partial(pretrained, "vit_tiny_patch16_224.augreg_in21k_ft_in1k", {"img_size": 96}),
}
# Square's 5,000 queries would take most of an hour on these.
GRADIENTS_ONLY = ("resnet18", "vit_tiny")


def main():
    arguments = parser(__doc__, CASES).parse_args()
    torch.set_num_threads(1)
    print("| Model | eps | Images | Robust, by seed | Seconds a seed | Fooled afterwards |")
    for name in arguments.cases:
        model, x, y, eps = CASES[name](arguments)
        run, started = partial(rk.evaluate, model, eps=eps, progress=False), time.process_time()
        reports = [run((x, y), seed=seed) for seed in range(SEEDS)]
        seconds, left = (
            (time.process_time() - started) / SEEDS,
            torch.tensor(reports[0].is_robust()),
        )
        targeted = partial(rk.attacks.apgd, loss="dlr", rivals=9)
        attacks = ["apgd", targeted] if name in GRADIENTS_ONLY else ["autoattack"]
        again = run((x[left], y[left]), attacks=attacks, seed=SEEDS) if left.any() else None
        more = again.is_robust().count(False) if again else 0
        counts = ", ".join(str(sum(report.is_robust())) for report in reports)
        warnings = {warning.split(":")[0] for report in reports for warning in report.warnings}
        print(
            f"| {name} | {eps:.3g} | {len(x)} | {counts} | {seconds:.1f} | {more} |",
            *warnings,
            flush=True,
        )


if __name__ == "__main__":
    main()
