"""The papers' figures. Each draws the first seed, and returns the numbers that go with it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from robustkernels.attacks import fgsm
from robustkernels.evaluation.plots import new_figure, show_image
from robustkernels.reproduction.lab import CURVE_EPS, Lab, Trial
from robustkernels.reproduction.tables import Trials

_MAP_IMAGES = 2
_LEAST_TSNE_IMAGES = 2000


@dataclass(frozen=True)
class Picture:
    draw: Callable[[Any, Lab, Mapping[str, Trial]], dict[str, Any]]

    def measure(self, lab: Lab, trials: Trials, stem: str) -> dict[str, Any]:
        figure = new_figure()
        values = self.draw(figure, lab, {name: seeds[0] for name, seeds in trials.items()})
        figure.savefig(lab.folder / f"{stem}.png", dpi=110)
        return dict(picture=f"{stem}.png", values=values)

    def describe(self, result: dict[str, Any]) -> str:
        return f"Drawn in {result['picture']}"


@torch.no_grad()
def _tsne(figure: Any, lab: Lab, trials: Mapping[str, Trial]) -> dict[str, Any]:
    from sklearn.manifold import TSNE
    from sklearn.metrics import silhouette_score

    images = lab.budget.test_images
    test, scores = lab.test(images and max(images, _LEAST_TSNE_IMAGES)), {}
    labels = test.labels.cpu().numpy()
    figure.set_size_inches(3 * len(trials) + 0.6, 3.3)
    panels = figure.subplots(1, len(trials), squeeze=False)[0]
    for axes, (name, trial) in zip(panels, trials.items(), strict=True):
        outputs = torch.cat([trial.model(x).softmax(1) for x, _ in test.batches(250)]).cpu().numpy()
        points = TSNE(perplexity=min(30, len(test) - 1), random_state=0).fit_transform(outputs)
        # Of the outputs themselves, as t-SNE does not keep distances.
        scores[name] = dict(images=len(test), silhouette=float(silhouette_score(outputs, labels)))
        dots = axes.scatter(*points.T, c=labels, s=3, cmap="tab10", vmin=-0.5, vmax=9.5)
        title = f"{name}: silhouette {scores[name]['silhouette']:.2f}"
        axes.set(xticks=[], yticks=[], title=title)
    figure.colorbar(dots, ticks=range(10), label="true class")
    return scores


def _curves(figure: Any, lab: Lab, trials: Mapping[str, Trial]) -> dict[str, Any]:
    figure.set_size_inches(6, 3.8)
    axes, curves = figure.subplots(), {}
    lines = (("test_accuracy", "clean", "-"), ("test_fgsm_accuracy", "FGSM at 8/255", "--"))
    for n, (name, trial) in enumerate(trials.items()):
        history = trial.history()
        curves[name] = {key: [epoch[key] for epoch in history] for key, _, _ in lines}
        for key, label, style in lines:
            epochs = range(1, len(history) + 1)
            axes.plot(epochs, curves[name][key], f"C{n}.{style}", label=f"{name}, {label}")
    title = f"{lab.name}, {history[0]['test_images']:,} test images"
    axes.set(xlabel="epoch", ylabel="accuracy", ylim=(0, 1), title=title)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.grid(alpha=0.3)
    axes.legend(ncols=2)
    return curves


@torch.no_grad()
def activation_maps(model: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The predictions, their class activation maps, and the mean of the first stage's channels.

    ``model`` is one of our ResNets, whose classifier pools the last stage.
    """
    maps: list[Tensor] = []
    with (
        model.layer1.register_forward_hook(lambda _, inputs, output: maps.append(output)),
        model.classifier.register_forward_pre_hook(lambda _, inputs: maps.append(inputs[0])),
    ):
        predictions = model(x).argmax(1)
    first, last = maps
    weights = model.classifier[-1].weight[predictions]
    return predictions, torch.einsum("bc,bchw->bhw", weights, last), first.mean(1)


def _maps(figure: Any, lab: Lab, trials: Mapping[str, Trial]) -> dict[str, Any]:
    x, y = lab.test(_MAP_IMAGES)[:]
    figure.set_size_inches(10, 1.9 * len(trials) * len(x))
    grid, found = figure.subplots(len(x) * len(trials), 6, squeeze=False), {}
    for m, (name, trial) in enumerate(trials.items()):
        views = {"clean": x, "FGSM": fgsm(trial.model, x, y, eps=CURVE_EPS)}
        for v, (view, images) in enumerate(views.items()):
            predictions, classes, features = activation_maps(trial.model, images)
            found[f"{name}, {view}"] = predictions.tolist()
            heat = nn.functional.interpolate(classes[:, None], x.shape[2:], mode="bilinear")[:, 0]
            for n, image in enumerate(images.cpu()):
                shown, heated, early = grid[n * len(trials) + m, 3 * v : 3 * v + 3]
                show_image(shown, image, 0, 1, f"{name}, {view}\nclass {int(y[n])}")
                show_image(heated, image, 0, 1, f"activation of\npredicted {int(predictions[n])}")
                heated.imshow(heat[n].cpu().numpy(), cmap="inferno", alpha=0.6)
                first = features[n, None].cpu()
                show_image(early, first, float(first.min()), float(first.max()), "first stage")
    return dict(labels=y.tolist(), predictions=found)


TSNE, CURVES, MAPS = Picture(_tsne), Picture(_curves), Picture(_maps)
