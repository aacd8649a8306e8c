"""Each library's form of an attack, as a function from (x, y) to adversarial examples.

A builder takes the model, an example batch, the attack's name and our settings. It returns None if
the library lacks that attack.
"""

import copy
import importlib.util
import math
import sys
from functools import partial
from types import SimpleNamespace

import torch

from benches.attacks import plain


def _torchattacks(model, x, attack, s):
    import torchattacks as ta

    if attack == "jsma":
        jsma = ta.JSMA(model, s.theta, s.gamma)
        jsma.set_mode_targeted_by_label(quiet=True)
        return jsma
    return {
        "fgsm": lambda: ta.FGSM(model, s.eps),
        "bim": lambda: ta.BIM(model, s.eps, s.step_size, s.steps),
        "pgd": lambda: ta.PGD(model, s.eps, s.step_size, s.steps),
        "pgd_l2": lambda: ta.PGDL2(model, s.eps, s.step_size, s.steps),
        "mim": lambda: ta.MIFGSM(model, s.eps, s.step_size, s.steps),
        "carlini_wagner": lambda: ta.CW(model, s.c, 0, s.steps * s.search_steps, s.lr),
        "ead": lambda: ta.EADEN(model, 0, s.lr, s.search_steps, s.steps, True, s.c, s.beta),
        "deepfool": lambda: ta.DeepFool(model, s.steps),
    }.get(attack, lambda: None)()


def _frozen(model, x, attack, s):
    """torchattacks on a frozen, channels-last copy under torch.compile."""
    frozen = copy.deepcopy(model).requires_grad_(False).to(memory_format=torch.channels_last)
    return _torchattacks(torch.compile(frozen, dynamic=False), x, attack, s)


def _foolbox(model, x, attack, s):
    import foolbox
    from foolbox import attacks as fb

    def loop():
        return {"abs_stepsize": s.step_size, "steps": s.steps}

    chosen = {
        "fgsm": fb.FGSM,
        "bim": lambda: fb.LinfBasicIterativeAttack(**loop()),
        "pgd": lambda: fb.LinfPGD(**loop()),
        "pgd_l2": lambda: fb.L2PGD(**loop()),
        "mim": lambda: fb.LinfMomentumIterativeFastGradientMethod(**loop()),
        "carlini_wagner": lambda: fb.L2CarliniWagnerAttack(s.search_steps, s.steps, s.lr, 0, s.c),
        "ead": lambda: fb.EADAttack(s.search_steps, s.steps, s.lr, 0, s.c, s.beta),
        "deepfool": lambda: fb.L2DeepFoolAttack(steps=s.steps),
        "deepfool_linf": lambda: fb.LinfDeepFoolAttack(steps=s.steps),
    }.get(attack, lambda: None)()
    wrapped = foolbox.PyTorchModel(model, (0, 1), device=x.device)
    budget = {"epsilon": s.eps} if hasattr(s, "eps") else {}
    # `run` leaves out the scoring pass that calling the attack would add.
    return chosen and (lambda x, y: chosen.run(wrapped, x, y, **budget))


def adv_lib_attacks():
    if "visdom" not in sys.modules and not importlib.util.find_spec("visdom"):
        sys.modules["visdom"] = SimpleNamespace(Visdom=object)  # Imported only for plots.
    from adv_lib import attacks

    return attacks


def _adv_lib(model, x, attack, s):
    al = adv_lib_attacks()

    def pgd(x, y):
        start = attack == "pgd"
        return al.pgd_linf(
            model, x, y, s.eps, steps=s.steps, random_init=start, absolute_step_size=s.step_size
        )

    return {
        "bim": pgd,
        "pgd": pgd,
        "carlini_wagner": lambda x, y: al.carlini_wagner_l2(
            model, x, y, False, 0, s.lr, s.c, s.search_steps, s.steps
        ),
        "deepfool": lambda x, y: al.df(model, x, y, steps=s.steps),
        "deepfool_linf": lambda x, y: al.df(model, x, y, steps=s.steps, norm=math.inf),
    }.get(attack)


def _art(model, x, attack, s):
    from art.attacks import evasion
    from art.estimators.classification import PyTorchClassifier

    classifier = PyTorchClassifier(
        model,
        torch.nn.CrossEntropyLoss(),
        tuple(x.shape[1:]),
        model(x[:2]).shape[1],
        clip_values=(0.0, 1.0),
        device_type="gpu" if x.is_cuda else "cpu",
    )
    quiet = {"batch_size": len(x), "verbose": False}

    def loop():
        return {"eps": s.eps, "eps_step": s.step_size, "max_iter": s.steps, **quiet}

    def search():
        rounds = {"binary_search_steps": s.search_steps, "max_iter": s.steps}
        return {"learning_rate": s.lr, "initial_const": s.c, **rounds, **quiet}

    pgd = evasion.ProjectedGradientDescent
    chosen = {
        "fgsm": lambda: evasion.FastGradientMethod(classifier, eps=s.eps, batch_size=len(x)),
        "bim": lambda: evasion.BasicIterativeMethod(classifier, **loop()),
        "pgd": lambda: pgd(classifier, num_random_init=1, **loop()),
        "pgd_l2": lambda: pgd(classifier, norm=2, num_random_init=1, **loop()),
        "mim": lambda: evasion.MomentumIterativeMethod(classifier, **loop()),
        "carlini_wagner": lambda: evasion.CarliniL2Method(classifier, **search()),
        "ead": lambda: evasion.ElasticNet(classifier, beta=s.beta, **search()),
        "deepfool": lambda: evasion.DeepFool(classifier, s.steps, epsilon=0.02, **quiet),
        "jsma": lambda: evasion.SaliencyMapMethod(classifier, s.theta, s.gamma, **quiet),
    }.get(attack, lambda: None)()

    def run(x, y):
        return torch.from_numpy(chosen.generate(x.cpu().numpy(), y.cpu().numpy())).to(x)

    return chosen and run


def _plain(model, x, attack, s, is_compiled):
    if attack not in ("fgsm", "bim", "pgd"):
        return None
    model = torch.compile(model) if is_compiled else model
    loop = (s.eps, 1) if attack == "fgsm" else (s.step_size, s.steps)
    if is_compiled:  # Compiling is not timed.
        plain.PGD(model, s.eps, s.eps, 1)(x, model(x).argmax(1))
    return plain.PGD(model, s.eps, *loop, random_start=attack == "pgd")


# These need no library, and run only when they are named.
PLAIN = {"eager": partial(_plain, is_compiled=False), "compiled": partial(_plain, is_compiled=True)}
_BUILDERS = {"torchattacks": _torchattacks, "foolbox": _foolbox, "adv_lib": _adv_lib, "art": _art}
INSTALLED = {name: build for name, build in _BUILDERS.items() if importlib.util.find_spec(name)}
DEFAULT = list(INSTALLED)
if "torchattacks" in INSTALLED:
    INSTALLED["frozen"] = _frozen
MISSING = sorted(_BUILDERS.keys() - INSTALLED.keys())
