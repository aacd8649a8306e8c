"""How much training and testing an experiment gets."""

from collections.abc import Callable
from dataclasses import dataclass

FD, IB = "fd", "ib"


@dataclass(frozen=True, kw_only=True)
class Budget:
    """``None`` is the paper's own setting, or all the images.

    Args:
        resnet: stands in for the paper's ResNet.
        train_images: with those held out for validation.
        epochs: of every model.
        costly_epochs: for models that take ten times as long an image.
        validation_images: held out to choose the best epoch.
        test_images: for the attacks in a ball, and rk.evaluate.
        search_images: for JSMA, C&W, EAD and DeepFool.
        cw_steps: of each round of the IB paper's C&W.
        cw_rounds: of that attack.
        seeds: how many times each model is trained.
    """

    resnet: str | None = None
    train_images: int | None = None
    epochs: int | None = None
    costly_epochs: int | None = None
    validation_images: int = 1000
    test_images: int | None = None
    search_images: int | None = None
    cw_steps: int = 1000
    cw_rounds: int = 9
    seeds: int = 1


def _small(paper: str, data: str) -> Budget:
    is_grey = data.endswith("mnist")
    if paper == IB and is_grey:
        return Budget(
            epochs=3,
            validation_images=500,
            test_images=1000,
            search_images=250,
            cw_steps=100,
            cw_rounds=3,
            seeds=3,
        )
    return Budget(
        resnet="resnet8",
        train_images=20_250,
        epochs=6 if is_grey else 4,
        costly_epochs=2 if is_grey else 1,
        validation_images=250,
        test_images=250,
        search_images=50,
        cw_steps=100,
        cw_rounds=3,
    )


# Each gives the budget for a paper and a data set.
BUDGETS: dict[str, Callable[[str, str], Budget]] = {
    "small": _small,
    "full": lambda paper, data: Budget(),
}
