"""What is measured: a model, a batch, an attack and its settings."""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn

import robustkernels as rk
from benches.attacks import outside


@dataclass
class Case:
    work: str
    attack: str
    model: str
    images: int
    settings: dict
    skip: tuple = field(default=())  # Peers that would take minutes at this size.

    @property
    def name(self):
        return f"{self.work}/{self.attack}/{self.model}/{self.images}"


def _resnet18():
    from torchvision.models import resnet18

    model = resnet18(num_classes=10)
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity()
    return model


def _resnet50():
    from torchvision.models import resnet50

    return resnet50()


def _vit_small():
    from torchvision.models import VisionTransformer

    model = VisionTransformer(224, 16, num_layers=12, num_heads=6, hidden_dim=384, mlp_dim=1536)
    model.heads.head.reset_parameters()  # It starts at zero, which has no gradient.
    return model


def _convnext_tiny():
    from torchvision.models import convnext_tiny

    return convnext_tiny()


# Untrained, so that they need no download: each is a builder and an image size.
UNTRAINED = {
    "resnet32": (rk.models.CifarResNet, 32),
    "resnet32_f+d": (
        partial(rk.models.build_named, "resnet32", (3, 32, 32), 10, variant="F+D"),
        32,
    ),
    "resnet18": (_resnet18, 32),
    "preact_resnet18": (partial(rk.models.ResNet18, preactivation=True), 32),
    "wrn_28_10": (rk.models.WideResNet, 32),
    "vgg16": (rk.models.VGG16, 32),
    "resnet50": (_resnet50, 224),
    "vit_small": (_vit_small, 224),
    "convnext_tiny": (_convnext_tiny, 224),
}


def load(case, folder, device):
    """The model, images and labels. An untrained model's labels are its own predictions."""
    count = case.images
    if case.model not in UNTRAINED:
        x, y = outside.load_images(folder, case.model, count)
        return outside.load_model(folder, case.model).to(device), x.to(device), y.to(device)
    build, side = UNTRAINED[case.model]
    torch.manual_seed(0)
    model, x = build().to(device), torch.rand(count, 3, side, side).to(device)
    torch.optim.swa_utils.update_bn([x[:32]], model)
    with torch.no_grad():
        last = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
        last.bias -= model.eval()(x).mean(0)  # Or it predicts one class, whatever the input.
        return model, x, model(x).argmax(1)


def _pgd_10():
    """The field's usual networks, in batches that a CPU finishes within a minute."""
    settings = {"eps": 1 / 255, "steps": 10, "step_size": 0.25 / 255}
    for model, images in (
        ("cifar10_resnet20", 128),
        ("resnet32", 128),
        ("resnet32_f+d", 128),
        ("resnet18", 64),
        ("preact_resnet18", 64),
        ("vgg16", 128),
        ("wrn_28_10", 24),
        ("resnet50", 12),
        ("vit_small", 12),
        ("convnext_tiny", 12),
    ):
        yield Case("pgd10", "pgd", model, images, settings)


def _small_jobs():
    """Too little work for the fast copy, or just enough."""
    for model, images, steps in (
        ("mnist_cnn_a_adv", 8, 10),
        ("mnist_cnn_a_adv", 1, 100),
        ("cifar10_resnet20", 1, 10),
        ("cifar10_resnet20", 1, 100),
        ("cifar10_resnet20", 16, 10),
        ("resnet18", 1, 50),
        ("resnet18", 10, 10),
    ):
        settings = {"eps": 1 / 255, "steps": steps, "step_size": 0.25 / 255}
        yield Case(f"small_{steps}_steps", "pgd", model, images, settings)


def _every_step():
    for model, images, eps, steps, attacks in (
        ("mnist_conv_small_nat", 1000, 0.1, 10, "pgd"),
        ("mnist_cnn_a_adv", 1000, 0.3, 10, "fgsm bim pgd mim"),
        ("mnist_trades", 128, 0.3, 10, "pgd"),
        ("cifar10_cnn_a_adv", 500, 2 / 255, 10, "pgd"),
        ("cifar10_resnet2b_adv", 500, 2 / 255, 10, "fgsm pgd"),
        ("cifar10_resnet20", 128, 1 / 255, 10, "fgsm bim mim"),
        ("resnet32", 128, 1 / 255, 1, "fgsm"),
        ("resnet18", 128, 1 / 255, 1, "fgsm"),
        ("resnet50", 16, 1 / 255, 1, "fgsm"),
        ("vit_small", 8, 1 / 255, 1, "fgsm"),
    ):
        for attack in attacks.split():
            loop = {} if attack == "fgsm" else {"steps": steps, "step_size": eps / min(steps, 4)}
            yield Case("steps", attack, model, images, {"eps": eps, **loop})
    l2 = {"eps": 0.25, "steps": 10, "step_size": 0.0625, "norm": "l2"}
    yield Case("steps", "pgd_l2", "cifar10_resnet20", 64, l2)


def _stop_on_success():
    for model, images, eps in (
        ("mnist_cnn_a_adv", 500, 0.3),
        ("mnist_trades", 64, 0.3),
        ("cifar10_resnet2b_adv", 500, 2 / 255),
        ("cifar10_resnet20", 64, 1 / 255),
        ("resnet32", 32, 1 / 255),
    ):
        settings = {"eps": eps, "steps": 50, "step_size": eps / 4, "stop_on_success": True}
        yield Case("stop", "pgd", model, images, settings)


def _minimal_norm():
    slow = ("torchattacks", "art")
    for model, images, lr, skip in (
        ("mnist_conv_small_nat", 100, 0.1, ()),
        ("cifar10_resnet2b_adv", 64, 0.01, slow),
        ("cifar10_resnet20", 16, 0.01, slow),
    ):
        search = {"steps": 100, "search_steps": 5}
        yield Case("minimal", "carlini_wagner", model, images, {**search, "c": 1.0, "lr": lr}, skip)
        settings = {**search, "c": 0.01, "lr": 0.01, "beta": 0.01}
        yield Case("minimal", "ead", model, images, settings, skip)
        # From c = 0.01 the other libraries' first rounds move nothing, which makes them weaker.
        yield Case("minimal_c10", "ead", model, images, settings | {"c": 10.0}, slow)
    for model, images, skip in (
        ("mnist_conv_small_nat", 100, ()),
        ("cifar10_resnet2b_adv", 256, slow),
        ("cifar10_resnet20", 64, slow),
    ):
        yield Case("minimal", "deepfool", model, images, {"steps": 50, "norm": "l2"}, skip)
        yield Case("minimal", "deepfool_linf", model, images, {"steps": 50, "norm": "linf"}, skip)


def _jsma():
    for model, images, gamma, skip in (
        ("mnist_conv_small_nat", 20, 0.1, ()),
        ("mnist_conv_small_nat", 200, 0.1, ("torchattacks",)),
        ("cifar10_resnet20", 32, 0.02, ("torchattacks",)),
        ("resnet32", 4, 0.01, ()),
    ):
        yield Case("jsma", "jsma", model, images, {"theta": 1.0, "gamma": gamma}, skip)


CASES = [
    *_pgd_10(),
    *_small_jobs(),
    *_every_step(),
    *_stop_on_success(),
    *_minimal_norm(),
    *_jsma(),
]
