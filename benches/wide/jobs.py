"""Training, whole jobs at ten times their size, loaders and commands."""

import copy
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from PIL import Image

import robustkernels as rk
from benches.measure import peak_bytes
from benches.wide.clock import fastest, threads
from robustkernels.training.recipes.recipe import METHODS


def _images(count, shape, classes, device):
    return torch.rand(count, *shape, device=device), torch.randint(classes, (count,), device=device)


def _own_loop(model, method, data, batch_size):
    optimizer = torch.optim.Adam(model.parameters())
    method.prepare(model.train())
    for x, y in rk.data.ImageSet(*data).batches(batch_size):
        method.step(model, optimizer, x, y)


def methods(device):
    """`rk.fit` with its set-up, beside the same method's steps in a bare loop."""
    everything, shape = torch.get_num_threads(), (3, 9, 11)
    for label, batch, batches, classes, count in [
        ("batch 2", 2, 12, 10, everything),
        ("batch 4096", 4096, 1, 10, everything),
        ("2 classes", 64, 4, 2, everything),
        ("20,000 classes", 64, 2, 20_000, everything),
        ("one thread", 64, 4, 10, 1),
    ]:
        data = _images(batch * batches, shape, classes, device)
        for name in METHODS:
            changes = dict(smoothing=0.2) if name == "feature-scatter" else {}
            recipe = rk.training.named_recipe(model="small-cnn", method=name, **changes)
            model = recipe.make_model(shape, classes).to(device)
            method = recipe.make_method(copy.deepcopy(model))
            options = dict(batch_size=batch, epochs=1, validation=None, progress=False)
            with threads(count):
                fit = partial(rk.fit, model, data, method=method, **options)
                ours, bare = fastest(device, fit, partial(_own_loop, model, method, data, batch))
            times = {"images a second": 1000 * len(data[1]) / ours, "speed-up": bare / ours}
            yield dict(method=name, case=label) | times


def scale(device):
    """How much longer, and how much more memory, ten times the size takes."""

    def loss(op, shape):
        logits = torch.randn(shape, device=device, requires_grad=True)
        other = torch.zeros(shape[0], dtype=torch.long, device=device)
        other = torch.randn_like(logits) if op == "feature_kl" else other
        return lambda: torch.autograd.grad(getattr(rk, op)(logits, other), logits)

    def job(function, images, shape=(3, 16, 16), **settings):
        model = rk.models.CifarResNet(8, width=4).to(device).eval()
        x, _ = _images(images, shape, 10, device)
        y = model(x).argmin(1) if function is rk.attacks.jsma else model(x).argmax(1)
        if function in (rk.evaluate, rk.fit):
            return lambda: function(model, (x, y), progress=False, **settings)
        return partial(function, model, x, y, **settings)

    attacks = rk.attacks
    for label, make in {
        "diversity loss, batch": lambda k: loss("ensemble_diversity_loss", (1024 * k, 3, 100)),
        "diversity loss, classes": lambda k: loss("ensemble_diversity_loss", (64, 3, 5000 * k)),
        "feature KL, width": lambda k: loss("feature_kl", (256, 2048 * k)),
        "PGD, batch": lambda k: job(attacks.pgd, 256 * k, eps=0.01),
        "PGD, pixels": lambda k: job(attacks.pgd, 32, (3, 32, 32 * k), eps=0.01),
        "C&W, batch": lambda k: job(attacks.carlini_wagner, 128 * k, steps=10, search_steps=1),
        "DeepFool, batch": lambda k: job(attacks.deepfool, 128 * k, steps=3),
        "JSMA, pixels": lambda k: job(attacks.jsma, 32, (3, 32, 32 * k), gamma=0.005 / k),
        "evaluate, images": lambda k: job(rk.evaluate, 32 * k, eps=1e-4, batch_size=32),
        "fit, images": lambda k: job(rk.fit, 512 * k, epochs=1, validation=None),
    }.items():
        calls = make(1), make(10)
        (small, large), peaks = fastest(device, *calls), [peak_bytes(c, device) for c in calls]
        memory = {"peak MiB": peaks[0] / 2**20, "memory x": peaks[1] / peaks[0]}
        yield {"ten times": label, "ms": small, "time x": large / small} | memory


def _write_photos(folder, count, size):
    for n in range(count):
        (folder / str(n % 2)).mkdir(parents=True, exist_ok=True)
        coarse = torch.randint(256, (12, 16, 3), dtype=torch.uint8).numpy()
        Image.fromarray(coarse).resize(size).save(folder / str(n % 2) / f"{n}.jpg")


def loaders(device):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        _write_photos(root / "small", 1000, (33, 31))
        _write_photos(root / "photos", 10, (4000, 3000))
        x, y = _images(4096, (3, 33, 31), 10, device)
        rk.data.save_npz(root / "set.npz", x, y)
        augment, held = rk.data.Augment(shift=4, flip=True), rk.data.ImageSet(x, y)

        def folder(name, **options):
            return rk.data.ImageSet.from_dataset(rk.data.ImageFolder(root / name, **options))

        for label, images, call in [
            ("image folder, 33x31", 1000, partial(folder, "small")),
            ("image folder, 4000x3000 to 224", 10, partial(folder, "photos", size=224)),
            ("npz", 4096, partial(rk.data.load_npz, root / "set.npz")),
            ("augmented batches of 1", 4096, lambda: [augment(x) for x, _ in held.batches(1)]),
            ("one augmented batch of 4096", 4096, lambda: augment(x)),
        ]:
            yield {"loader": label, "images a second": 1000 * images / fastest(device, call)[0]}


def commands(device):
    """Small jobs in new processes, so mostly start-up."""
    model, tool = "run/best.safetensors", "-m robustkernels"
    data = f"--data digits --quiet --device {device.type}"
    environment = os.environ | {"PYTHONPATH": str(Path(rk.__file__).parents[1])}
    with tempfile.TemporaryDirectory() as folder:
        for words in [
            "-c __import__('torch')",
            "-c __import__('robustkernels')",
            f"{tool} info",
            f"{tool} reproduce",
            f"{tool} train {data} --epochs 1 --out run",
            f"{tool} evaluate {model} {data} --eps 0.1 --limit 20",
            f"{tool} attack {model} {data} --attack pgd --eps 0.1 --output adv.npz",
            f"{tool} export {model} --output model.onnx --no-costs",
        ]:
            started, command = time.perf_counter(), [sys.executable, *words.split()]
            subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
            yield dict(python=words, seconds=time.perf_counter() - started)
