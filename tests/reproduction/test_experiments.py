import json
from dataclasses import replace

import pytest
import torch
from PIL import Image

import robustkernels as rk
from robustkernels.cli import main, reproduce
from robustkernels.reproduction import BUDGETS, EXPERIMENTS, Budget, Lab, contenders, protocols
from robustkernels.reproduction import lab as lab_module
from robustkernels.reproduction.figures import activation_maps
from robustkernels.reproduction.tables import Table
from tests.training.kit import assert_same_weights


def stored(lab, name):
    return json.loads((lab.folder / f"{name}-{lab.name}.json").read_text())


def forbid(monkeypatch, *names):
    for name in names:
        monkeypatch.setattr(lab_module, name, lambda *_, n=name, **__: pytest.fail(f"ran {n}"))


def test_a_table_has_three_figures_a_cell_and_is_not_measured_twice(lab, monkeypatch):
    lab.budget = replace(lab.budget, seeds=2)
    text = EXPERIMENTS["ib-table6"].run(lab, ["plain", "ib"])
    result = stored(lab, "ib-table6")
    assert result["models"]["ib"]["beta"] == 1e-3 and result["budget"]["epochs"] == 2
    rows = {(r["attack"], round(r.get("eps", 0) * 255)): n for n, r in enumerate(result["rows"])}
    cell = result["columns"]["ib"][rows["PGD-40", 16]]
    assert cell["paper"] == 91.4
    for trial, strong, weak in zip(
        lab.trials(contenders.STUDENT), cell["evaluate"], cell["ours"], strict=True
    ):
        options = dict(eps=protocols.IB_RADII, seed=trial.seed, progress=False)
        report = rk.evaluate(trial.model, lab.test(12), **options)
        assert strong == pytest.approx(100 * report.robust_accuracy, abs=1e-3)
        assert 0 < strong <= weak
    assert "PGD-40, eps 16/255" in text and "91.4 / " in text and "2 epochs of 1,397" in text

    forbid(monkeypatch, "fit_recipe", "evaluate", "accuracy", "load_checkpoint")
    assert EXPERIMENTS["ib-table6"].run(lab, ["plain", "ib"]) == text


def test_an_interrupted_model_goes_on_to_the_same_weights_and_curves(lab, tmp_path, monkeypatch):
    lab.device = torch.device("cpu")
    (whole,) = replace(lab, folder=tmp_path / "whole").trials(contenders.STUDENT)
    test_epoch = lab_module.Trial._test_epoch

    def interrupt(trial, epoch, model):
        if trial.teacher and epoch.epoch == 2:
            raise KeyboardInterrupt
        test_epoch(trial, epoch, model)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(lab_module.Trial, "_test_epoch", interrupt)
        lab.trials(contenders.STUDENT)[0].history()
    (resumed,) = lab.trials(contenders.STUDENT)
    assert_same_weights(resumed.model, whole.model)
    first, second = ([e["test_fgsm_accuracy"] for e in t.history()] for t in (resumed, whole))
    assert len(first) == 2 and first == second


def test_results_of_another_budget_are_never_mixed_in(lab):
    (trial,) = lab.trials(contenders.PLAIN)
    probe = protocols.dong(lab.budget, (), (0.1,))[0]
    few = trial.accuracies_under(probe)
    lab.budget = replace(lab.budget, test_images=359)
    assert trial.accuracies_under(probe) != few
    lab.budget = replace(lab.budget, epochs=3)
    with pytest.raises(ValueError, match="has epochs = 2, not 3"):
        lab.trials(contenders.PLAIN)


def test_a_budget_that_was_refused_can_be_corrected(lab):
    too_few = replace(lab, budget=replace(lab.budget, train_images=30))
    with pytest.raises(ValueError, match="cannot hold 40 of 30"):
        too_few.trials(contenders.PLAIN)[0].history()
    assert len(lab.trials(contenders.PLAIN)[0].history()) == 2


def test_the_printed_loss_adds_what_ours_subtracts():
    logits, labels = torch.randn(8, 3, 10), torch.arange(8)
    neither, ours, printed = (
        c.recipe("mnist", Budget()).make_method().loss(logits, labels)
        for c in (contenders.F, contenders.F_D, contenders.F_D_PRINTED)
    )
    assert printed > neither + 0.1
    torch.testing.assert_close(printed - neither, neither - ours)


@pytest.mark.parametrize("name", ["fd-tsne", "ib-curves", "ib-maps"])
def test_each_figure_is_drawn(lab, name):
    lab.name, lab.budget = "cifar10", replace(lab.budget, epochs=1, train_images=300)
    EXPERIMENTS[name].run(lab, ["d", "plain"])
    result = stored(lab, name)
    assert result["values"]
    assert len(Image.open(lab.folder / result["picture"]).getcolors(1 << 24)) > 100


def test_a_class_activation_map_averages_to_its_logit():
    model, x = rk.models.CifarResNet(8).eval(), torch.rand(3, 3, 16, 16)
    predictions, maps, _ = activation_maps(model, x)
    logits = maps.mean((1, 2)) + model.classifier[-1].bias[predictions]
    torch.testing.assert_close(logits, model(x).amax(1))


def test_each_protocol_keeps_to_its_strength_and_uses_it(lab):
    lab.budget = replace(lab.budget, epochs=5)
    model, (x, y) = lab.trials(contenders.PLAIN)[0].model, lab.test(12)[:]
    for probe in protocols.wei("mnist") + protocols.dong(lab.budget, (40,), protocols.IB_RADII):
        shifts = [(attacked - x).flatten(1) for attacked in probe(model, x, y)]
        assert shifts[-1].count_nonzero() and not torch.equal(shifts[0], shifts[-1]), probe.name
        for strength, shift in zip(probe.strengths, shifts, strict=True):
            if probe.parameter == "gamma":
                assert shift.count_nonzero(1).max() <= strength * 64
            elif probe.parameter == "eps":
                sizes = shift.norm(2 if probe.name == "C&W" else torch.inf, 1)
                assert float(sizes.max()) == pytest.approx(strength, rel=1e-3), probe.name


@pytest.mark.parametrize("experiment", EXPERIMENTS.values(), ids=EXPERIMENTS)
def test_every_model_has_a_recipe_and_every_published_figure_a_cell(experiment, digits, tmp_path):
    for data in experiment.data:
        for budget in BUDGETS.values():
            lab = Lab(data, digits, budget(experiment.paper, data), tmp_path)
            assert all(lab.trials(c)[0].recipe.epochs for c in experiment.contenders)
        table = experiment.product
        if isinstance(table, Table) and "table" in experiment.name and data in table.published:
            cells = {"clean": 1} | {p.name: len(p.strengths) for p in table.probes(lab)}
            for model, figures in table.published[data].items():
                if experiment.name not in ("fd-table2", "fd-table3"):  # Parts of table 1.
                    assert model in [c.name for c in experiment.contenders]
                    assert {a: len(row) for a, row in figures.items()}.items() <= cells.items()


def test_the_full_budget_is_the_papers():
    recipe = contenders.ADVT.recipe("cifar10", BUDGETS["full"]("fd", "cifar10"))
    assert (recipe.model, recipe.epochs) == ("resnet32", 180)
    assert contenders.STUDENT_VGG.recipe("cifar10", Budget(resnet="resnet8")).model == "vgg16"


def test_the_command_lists_and_runs(digits, tmp_path, monkeypatch, capsys):
    assert main(["reproduce"]) == 0
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert listed == ["NAME", *EXPERIMENTS]
    monkeypatch.setattr(reproduce, "load_named", lambda *_, **__: digits)
    flags = f"--data mnist --models b --epochs 1 --data-dir . --out {tmp_path} --quiet"
    assert main(["reproduce", "fd-table2", *flags.split()]) == 0
    assert "99.6 / " in capsys.readouterr().out
    assert [path.name for path in tmp_path.glob("*.json")] == ["fd-table2-mnist.json"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("table9", "no experiment is named 'table9'"),
        ("fd --models ib", "no model is named 'ib'"),
        ("fd --data fashion-mnist", "none of those experiments runs on fashion-mnist"),
        ("ib-table6", "needs --data-dir"),
        ("ib-table6 --data-dir .", "To fetch mnist"),
    ],
)
def test_bad_input_gets_one_line_and_no_files(arguments, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["reproduce", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not list(tmp_path.iterdir())
