import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import robustkernels as rk
from tests.ops.tester import (
    DTYPES,
    LAYOUTS,
    WIDTHS,
    allocated_bytes,
    assert_identical,
    each_dtype,
    laid_out,
    placed,
    seeds,
)

BUDGET = {"step_size": 0.04, "eps": 0.1}


@pytest.fixture(params=["linf_step_", "l2_step_"])
def name(request):
    torch.manual_seed(0)
    return request.param


def make(*shape, momentum=False):
    x = torch.rand(shape)
    x_adv = (x + 0.03 * torch.randn(shape)).clamp(0, 1)
    inputs = {"x_adv": x_adv, "x": x, "grad": torch.randn(shape)}
    return inputs | ({"momentum": torch.randn(shape)} if momentum else {})


def compare(name, inputs, **options):
    exact = {key: value.clone() for key, value in inputs.items()}
    getattr(rk.reference, name)(**exact, **(BUDGET | options))
    assert getattr(rk, name)(**inputs, **(BUDGET | options)) is inputs["x_adv"]
    for key, value in inputs.items():
        working = 1e-14 if value.dtype == torch.float64 else 3e-7
        scale = value.abs().max().item() if key == "momentum" else 1
        rtol = torch.finfo(value.dtype).eps
        torch.testing.assert_close(value, exact[key], rtol=rtol, atol=working * (1 + scale))


def assert_in_ball(name, x_adv, x, eps):
    """Allows each element one float32 ulp, whatever its dtype."""
    ulp = torch.finfo(torch.float32).eps * x.double().abs().add(eps).clamp(max=1)
    excess = ((x_adv.double() - x.double()).abs() - ulp).clamp(min=0).flatten(1)
    assert (excess.norm(p=math.inf if name == "linf_step_" else 2, dim=1) <= eps).all()
    assert ((x_adv >= 0) & (x_adv <= 1)).all()


def test_matches_the_reference(kernel, name):
    @given(
        seed=seeds,
        batch=st.sampled_from([1, 2, 19]),
        shape=st.sampled_from([(w,) for w in WIDTHS] + [(3, 4, 8), (3, 5, 7), (2, 3, 2, 5)] * 6),
        dtype=st.sampled_from(DTYPES),
        layouts=st.lists(st.sampled_from(LAYOUTS), min_size=4, max_size=4) | st.just([""] * 4),
        momentum=st.booleans(),
        per_sample=st.booleans(),
        mask=st.sampled_from([None, "full", "shared", "channels"]),
        bounds=st.sampled_from([(0, 1), None, (0.25, None), "channels", "elements"]),
    )
    def check(seed, batch, shape, dtype, layouts, momentum, per_sample, mask, bounds):
        torch.manual_seed(seed)
        inputs = placed(make(batch, *shape, momentum=momentum), kernel.device, dtype)
        inputs = {k: laid_out(v, to) for (k, v), to in zip(inputs.items(), layouts, strict=False)}
        rand = lambda *size: torch.rand(size, device=kernel.device)  # noqa: E731
        options = {"decay": 0.9, "bounds": bounds}
        if per_sample:
            options |= {"eps": rand(batch), "step_size": (rand(batch) - 0.3).tolist()}
        if mask == "full":
            options["mask"] = rand(batch, *shape) < 0.5
        elif mask:
            sizes = shape if mask == "shared" else (batch, 1, *shape[1:])
            options["mask"] = (rand(*sizes) < 0.7).float()
        if bounds == "channels":
            options["bounds"] = ((0.3 * rand(shape[0])).tolist(), 0.7 + rand(shape[0]))
        elif bounds == "elements":
            options["bounds"] = (0.3 * rand(1, *shape), 0.7 + rand(batch, *shape))
        compare(name, inputs, **options)

    check()


@each_dtype
@pytest.mark.parametrize("momentum", [False, True])
def test_every_width(kernel, name, dtype, momentum):
    # From 4096 on, around each point where a row is shared by several blocks or threads.
    for width in [1, *WIDTHS, 1025, 2052, 4096, 4097, 4100, 8200, 16388, 32768, 32776]:
        compare(name, placed(make(2, width, momentum=momentum), kernel.device, dtype))


@pytest.mark.parametrize("momentum", [False, True])
def test_few_very_long_rows(kernel, name, momentum):
    inputs = make(3, 2**18 + 8, momentum=momentum)
    inputs["grad"] *= torch.tensor([[1.0], [1e-30], [1e30]])  # They need different passes.
    compare(name, placed(inputs, kernel.device), step_size=3.0, eps=10.0)


def test_known_values(kernel):
    x = torch.tensor([[0.5, 0.5, 0.5, 0.95]], device=kernel.device)
    grad = torch.tensor([[3.0, -4.0, 0.0, 0.0]], device=kernel.device)
    l2 = rk.l2_step_(x.clone(), x, grad, step_size=1.0, eps=0.5)
    assert l2[0].tolist() == pytest.approx([0.8, 0.1, 0.5, 0.95], abs=1e-6)
    grad[0, 3], momentum = 1.0, torch.tensor([[-4.0, 0.0, 0.0, 0.0]], device=kernel.device)
    linf = rk.linf_step_(x.clone(), x, grad, step_size=0.3, eps=0.1, momentum=momentum, decay=0.5)
    assert momentum[0].tolist() == pytest.approx([-0.5, -2.0, 0.0, 0.5])
    assert linf[0].tolist() == pytest.approx([0.4, 0.4, 0.5, 1.0])


@each_dtype
@pytest.mark.parametrize("momentum", [False, True])
def test_any_size_of_gradient_gives_the_same_step_inside_the_ball(kernel, name, dtype, momentum):
    limits = torch.finfo(dtype)
    inputs = placed(make(3, 200), kernel.device, dtype)
    signs, results = inputs["grad"].sign(), []
    for size in (1.0, limits.tiny * limits.eps, limits.tiny, limits.max, math.inf):
        extra = {"momentum": torch.zeros_like(signs)} if momentum else {}
        step = inputs | extra | {"x_adv": inputs["x_adv"].clone(), "grad": signs * size}
        results.append(getattr(rk, name)(**step, step_size=0.5, eps=0.3))
        assert_in_ball(name, results[-1], inputs["x"], 0.3)
        torch.testing.assert_close(results[-1], results[0])


@each_dtype
def test_many_steps_stay_in_the_ball(kernel, name, dtype):
    x = torch.rand(4, 600).pow(4).to(kernel.device, dtype)
    x_adv, grad = x.clone(), torch.randn_like(x)
    for step_size in (0.03, 0.5, -1.0, 30.0, -0.06):
        getattr(rk, name)(x_adv, x, grad, step_size=step_size, eps=8 / 255)
        assert_in_ball(name, x_adv, x, 8 / 255)
        assert (x_adv != x).any()


def test_step_that_cancels_a_far_start_ends_in_the_ball(kernel):
    x = torch.full((8, 300), 0.5, device=kernel.device)
    offset = torch.nn.functional.normalize(torch.randn_like(x))
    x_adv = rk.l2_step_(x + offset, x, -offset, step_size=0.9999, eps=5e-5)
    assert_in_ball("l2_step_", x_adv, x, 5e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_round_to_the_neighbour_nearer_x(kernel, dtype):
    every = torch.arange(-(2**15), 2**15, device=kernel.device).short().view(dtype)
    x = every[every.isfinite() & (every.abs() < 6e4)].view(1, -1)
    for step_size in (1e-7, 0.013, -0.3, 70.0):
        options = {"step_size": step_size, "eps": math.inf, "bounds": None}
        result = rk.linf_step_(x.clone(), x, torch.ones_like(x), **options)
        target = x.float() + step_size
        beyond = torch.nextafter(result, torch.full_like(x, step_size * math.inf))
        assert ((target - result.float()) * step_size >= 0).all()
        assert ((beyond.float() - target).sign() * step_size > 0).all()


def test_zero_gradient_leaves_a_valid_point_alone(kernel, name):
    inputs = placed(make(3, 50), kernel.device)
    inputs |= {"grad": torch.zeros_like(inputs["x"]), "momentum": torch.zeros_like(inputs["x"])}
    before = inputs["x_adv"].clone()
    assert_identical(getattr(rk, name)(**inputs, step_size=0.1, eps=5.0), before)
    assert_identical(getattr(rk, name)(**inputs, step_size=0.1, eps=0.0), inputs["x"])


@pytest.mark.parametrize("spoilt", ["x_adv", "x", "grad", "momentum"])
def test_nan_shows_in_its_own_sample_alone(kernel, name, spoilt):
    inputs = placed(make(3, 50, momentum=True), kernel.device)
    clean = getattr(rk, name)(**placed(inputs, kernel.device), **BUDGET)
    inputs[spoilt][1, 7] = math.nan
    result = getattr(rk, name)(**inputs, **BUDGET)
    assert result[1, 7].isnan()
    assert_identical(result[[0, 2]], clean[[0, 2]])


def test_masked_elements_never_move(kernel, name):
    inputs = placed(make(3, 50, momentum=True), kernel.device)
    mask = torch.arange(50, device=kernel.device) % 2 == 0
    inputs["x_adv"] = inputs["x"].clone()
    inputs["grad"][:, 1] = math.nan
    moved = getattr(rk, name)(**inputs, **BUDGET, mask=mask) != inputs["x"]
    assert_identical(moved, mask.expand(3, 50))


def test_empty_and_flat_inputs(kernel, name):
    for shape in [(0, 3, 4), (3, 0), (5,)]:
        compare(name, placed(make(*shape), kernel.device))


def test_offsets_beyond_32_bits(kernel, name):
    inputs = placed(make(2, 16), kernel.device, torch.bfloat16)
    far = inputs["x"].new_empty_strided((2, 16), (2**31, 1))
    compare(name, inputs | {"x_adv": far.copy_(inputs["x_adv"])})


def test_gradient_in_another_dtype(kernel, name):
    for dtype in (torch.float16, torch.float64):
        inputs = placed(make(3, 64), kernel.device)
        compare(name, inputs | {"grad": inputs["grad"].to(dtype)})


@pytest.mark.parametrize("shape", [(300, 784), (2, 300_000)])
def test_same_bits_for_any_thread_count_or_batch(device, name, shape):
    inputs, threads = make(*shape, momentum=True), torch.get_num_threads()
    first = getattr(rk, name)(**placed(inputs, device), **BUDGET)
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            assert_identical(getattr(rk, name)(**placed(inputs, device), **BUDGET), first)
    finally:
        torch.set_num_threads(threads)
    alone = placed({key: value[-1:] for key, value in inputs.items()}, device)
    assert_identical(getattr(rk, name)(**alone, **BUDGET), first[-1:])


def test_allocates_nothing_of_the_input_size(name):
    inputs = placed(make(8, 3, 32, 32, momentum=True), "cpu", torch.bfloat16, "reversed")
    options = BUDGET | {"mask": torch.rand(32, 32) < 0.5, "bounds": ([0, 0.1, 0.2], 1)}
    assert allocated_bytes(lambda: getattr(rk, name)(**inputs, **options)) < 1000


def test_what_a_large_batch_shares_takes_the_memory_of_one_sample(name):
    inputs, options = make(64, 3, 8, 8), BUDGET | {"bounds": ([0, 0.1, 0.2], 1)}
    assert allocated_bytes(lambda: getattr(rk, name)(**inputs, **options)) < 2 * 3 * 8 * 8 * 4


@pytest.mark.parametrize("written", ["x_adv", "momentum"])
def test_autograd_sees_the_write(device, name, written):
    inputs = placed(make(2, 5, momentum=True), device)
    weight = torch.ones(5, device=device, requires_grad=True)
    total = (weight * inputs[written]).sum()
    getattr(rk, name)(**inputs, **BUDGET)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()

    inputs[written].requires_grad_()
    with pytest.raises(RuntimeError, match=f"{name}: {written} requires grad"):
        getattr(rk, name)(**inputs, **BUDGET)
    with torch.no_grad():
        compare(name, inputs)


def test_inference_mode(device, name):
    with torch.inference_mode():
        compare(name, placed(make(2, 5, momentum=True), device))


def test_opcheck(device, name):
    x_adv, x, grad, momentum = placed(make(2, 5, momentum=True), device).values()
    budgets = 0.1, None, 0.0, torch.rand(2, device=device), 0.0, None, 1.0, None
    op = getattr(torch.ops.robustkernels, name).default
    results = torch.library.opcheck(op, (x_adv, x, grad, *budgets, x < 0.5, momentum, 0.9))
    assert set(results.values()) == {"SUCCESS"}


def test_compiles_to_one_graph(device, name):
    torch.compiler.reset()
    op, inputs = getattr(rk, name), make(2, 3, 4, momentum=True)
    compiled = torch.compile(op, fullgraph=True)
    for options in (BUDGET, {"step_size": 0.2, "eps": [0.1, 0.3], "bounds": ([0, 0.1, 0.2], None)}):
        eager, traced = placed(inputs, device), placed(inputs, device)
        version = traced["x_adv"]._version
        assert_identical(compiled(**traced, **options), op(**eager, **options))
        assert_identical(traced, eager)
        assert traced["x_adv"]._version > version


def test_disjoint_slices_of_one_buffer_are_allowed(name):
    for dim in (0, 1, 2):
        parts = torch.stack(list(make(4, 6).values()), dim).unbind(dim)
        compare(name, dict(zip(["x_adv", "x", "grad"], parts, strict=True)))


WRONG = [
    ("x", lambda a: {"x": a["x"][:2]}),
    ("x", lambda a: {"x": a["x"].double()}),
    ("x", lambda a: {"x": a["x_adv"]}),
    ("x_adv", lambda a: {"x_adv": a["x_adv"][:1].expand(4, 3, 5)}),
    ("x_adv", lambda a: {"x_adv": a["x_adv"].byte()}),
    ("grad", lambda a: {"grad": a["grad"].flatten(1)}),
    ("grad", lambda a: {"grad": None}),
    ("grad", lambda a: {"grad": a["grad"].to("meta")}),
    ("grad", lambda a: {"grad": a["x_adv"].flip(0).set_(a["x_adv"])}),
    ("momentum", lambda a: {"momentum": a["grad"]}),
    ("momentum", lambda a: {"momentum": 0.9}),
    ("mask", lambda a: {"mask": torch.ones(4, 5)}),
    ("mask", lambda a: {"mask": torch.ones(1, 4, 3, 5)}),
    ("mask", lambda a: {"mask": [1, 0, 1, 1, 1]}),
    ("eps", lambda a: {"eps": -0.1}),
    ("eps", lambda a: {"eps": math.nan}),
    ("eps", lambda a: {"eps": "8/255"}),
    ("eps", lambda a: {"eps": torch.ones(3)}),
    ("eps", lambda a: {"eps": torch.tensor([0.1, 0.1, 0.1, -0.1])}),
    ("step_size", lambda a: {"step_size": math.inf}),
    ("decay", lambda a: {"decay": -1}),
    ("bounds", lambda a: {"bounds": (1, 0)}),
    ("bounds", lambda a: {"bounds": 1}),
    ("bounds", lambda a: {"bounds": ([0, 0], 1)}),
    ("bounds", lambda a: {"bounds": ([0, 2, 0], 1)}),
]


@pytest.mark.parametrize("argument, change", WRONG)
def test_wrong_argument_is_named_and_nothing_is_written(name, argument, change):
    inputs = make(4, 3, 5)
    before = inputs["x_adv"].clone()
    with pytest.raises((ValueError, TypeError), match=rf"^{name}: .*\b{argument}\b"):
        getattr(rk, name)(**(inputs | BUDGET | change(inputs)))
    assert_identical(inputs["x_adv"], before)


@pytest.mark.parametrize("shape, bounds", [((300, 7), (0, 1)), ((2, 3, 9, 9), ([0, 0.3, 0.6], 1))])
def test_short_rows_and_long_channels(kernel, name, shape, bounds):
    compare(name, placed(make(*shape), kernel.device), bounds=bounds)
