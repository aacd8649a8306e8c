import pytest
import torch

import robustkernels as rk
from robustkernels.data import NAMES
from robustkernels.training import (
    PGD,
    RECIPES,
    TRADES,
    Diversity,
    FastStep,
    Recipe,
    fit_recipe,
    named_recipe,
)
from robustkernels.training.recipes.recipe import METHODS


def test_every_recipe_has_settings_for_every_data_set_and_every_method_a_recipe():
    recipes = [named_recipe(name, data) for name in RECIPES for data in (*NAMES, "photos/")]
    assert {recipe.method for recipe in recipes} == set(METHODS)


def test_the_recipes_of_wei_et_al():
    recipe = named_recipe("advt+f+d", "cifar10")
    method = recipe.make_method()
    assert (method.attack, method.clean_weight) == (PGD((0.01, 0.05)), 1)
    assert method.loss == Diversity(weights=(1, 2, 3), gamma=1, mu=0.01)
    assert [recipe.epochs * drop for drop in recipe.schedule] == pytest.approx([80, 120, 160])
    assert (recipe.epochs, recipe.optimizer, recipe.lr, recipe.flip) == (180, "adam", 1e-3, True)
    assert named_recipe("f", "mnist").make_method().loss.mu == 0
    mnist = named_recipe("d", "mnist")
    assert (mnist.epochs, mnist.schedule, mnist.flip, mnist.variant) == (40, (0.5,), False, "D")
    assert (
        len(named_recipe("adp", "mnist", model="small-cnn").make_model((1, 8, 8), 10).members) == 3
    )


def test_the_recipes_of_dong_and_he(resnet):
    for data, model, epochs, beta in [
        ("cifar10", "resnet18", 130, 1e-5),
        ("cifar100-coarse", "resnet18", 115, 1e-5),
        ("fashion-mnist", "small-cnn", 60, 1e-3),
    ]:
        recipe = named_recipe("ib", data)
        method = recipe.make_method(resnet)
        assert (recipe.model, recipe.epochs, method.beta) == (model, epochs, beta)
        assert method.attack == FastStep(8 / 255)


def test_another_method_does_not_inherit_the_recipes_beta():
    assert named_recipe("ib", "mnist", method="trades").make_method().beta == 6


def test_attack_and_loss_combine_freely():
    recipe = named_recipe("f+d", "mnist", method="trades", attack="fast", eps=0.2, beta=3.0)
    method = recipe.make_method()
    assert isinstance(method, TRADES) and method.beta == 3
    assert (method.attack, method.loss) == (FastStep(0.2), Diversity(weights=(1, 2, 3)))
    assert Recipe(method="trades", attack="pgd", steps=3).make_method().attack.loss == "kl"


def test_the_default_recipe_gives_robustness_that_standard_training_does_not(digits):
    def robust_accuracy(name):
        recipe = named_recipe(name, "digits", epochs=8)
        model = recipe.make_model((1, 8, 8), 10)
        fit_recipe(model, digits.train, recipe, validation=None, progress=False)
        return rk.training.accuracy(model, digits.test, attack=PGD(0.15, steps=20))

    torch.manual_seed(0)
    assert robust_accuracy("default") > max(0.5, robust_accuracy("standard") + 0.2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(name="fast"), "no recipe is named 'fast'"),
        (dict(method="mart"), "no method is named 'mart'"),
        (dict(beta=6.0), "pgd-at, .* has no use for beta"),
        (dict(mu=0.1), "CrossEntropy .* has no use for mu"),
        (dict(method="adt", norm="l2"), "Distributional, has no use for norm"),
        (dict(method="standard", steps=3), "without an attack, has no use for steps"),
        (dict(name="f+d", eps=0.1), "has no attack, so it has no use for eps"),
        (dict(name="f+d", variant="B"), "diversity loss needs variant"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        named_recipe(**changes).make_model((1, 8, 8), 10)
