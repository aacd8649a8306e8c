"""Each op beside its eager formula."""

import itertools
from functools import partial

import torch

import robustkernels as rk
from benches.wide.clock import fastest, threads
from robustkernels.ops import baselines

LOGITS = [(1, 3, 10), (4096, 3, 2), (4096, 2, 37), (1, 3, 20000), (64, 3, 20000), (97, 16, 131)]
FEATURES = [(1, 512), (4096, 2), (4096, 77), (1, 20000), (64, 20000), (33, 50, 7, 7)]
IMAGES = [(1, 3, 32, 32), (4096, 1, 1, 7), (4096, 3, 17, 19), (1, 3, 601, 799), (13, 3, 299, 299)]


def _laid_out(tensor, layout):
    if layout == "plain":
        return tensor
    if tensor.dim() == 4:
        return tensor.contiguous(memory_format=torch.channels_last)
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)


def _with_backward(function, leaf, *others, **settings):
    value = function(leaf, *others, **settings)
    torch.autograd.grad(value, leaf, torch.ones_like(value))


def _cases(device, dtype, layout):
    """An op's name, a shape, and a function that runs either version of the op."""

    def make(shape, draw=torch.randn):
        return _laid_out(draw(shape, device=device).to(dtype), layout)

    for shape in LOGITS:
        logits, labels = make(shape).requires_grad_(), torch.randint(2, shape[:1], device=device)
        yield "branch_average", shape, _with_backward, (logits,), {}
        for op in ("logdet_diversity", "ensemble_diversity_loss"):
            yield op, shape, _with_backward, (logits, labels), {}
    for shape in FEATURES:
        pair, logits = (make(shape).requires_grad_(), make(shape)), make((shape[0], 10))
        labels = torch.randint(10, shape[:1], device=device)
        yield "feature_kl", shape, _with_backward, pair, {}

        def bottleneck(function, features, reference, logits, labels):
            _with_backward(lambda f: function(logits, labels, f, reference, beta=0.1), features)

        yield "information_bottleneck_loss", shape, bottleneck, (*pair, logits, labels), {}
    for shape, op in itertools.product(IMAGES, ("linf_step_", "l2_step_")):
        x = make(shape, torch.rand)
        tensors, settings = (x.clone(), x, make(shape)), dict(step_size=0.01, eps=0.03)
        yield op, shape, lambda function, *a, **k: function(*a, **k), tensors, settings


def rows(device):
    everything = torch.get_num_threads()
    for dtype, layout, count in [
        (torch.float32, "plain", everything),
        (torch.float32, "plain", 1),
        (torch.float32, "permuted", everything),
        (torch.bfloat16, "plain", everything),
    ]:
        for op, shape, run, tensors, settings in _cases(device, dtype, layout):
            eager = getattr(baselines, op)
            if dtype == torch.bfloat16 and "diversity" in op:  # PyTorch has no such log-det.
                eager = partial(lambda f, logits, labels: f(logits.float(), labels), eager)
            calls = (partial(run, f, *tensors, **settings) for f in (getattr(rk, op), eager))
            with threads(count):
                ours, theirs = fastest(device, *calls, least=5)
            case = dict(op=op, shape="x".join(map(str, shape)), dtype=str(dtype)[6:])
            times = {"ms": ours, "eager ms": theirs, "speed-up": theirs / ours}
            yield case | dict(layout=layout, threads=count) | times
