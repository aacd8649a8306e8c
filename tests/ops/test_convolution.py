import numpy
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import robustkernels as rk
from robustkernels.ops import dispatch
from robustkernels.ops.convolution import choose_route, convolution, pack_filters
from robustkernels.reference import convolution as reference
from tests.kernels import running_on

CHANNELS = st.sampled_from([1, 3, 8, 13, 16, 24, 32, 50, 64, 70, 176])
ROUTES = [("winograd", False), ("winograd", True), ("gather", False), ("gather", True)]
each_route = pytest.mark.parametrize("route, gradient", [*ROUTES, ("scatter", True)])


@pytest.fixture(params=rk.instruction_sets(), autouse=True)
def _each_instruction_set(request):
    torch.manual_seed(0)
    with running_on(request.param):
        yield


def packed(mask):
    bits = numpy.packbits(mask.movedim(1, -1).contiguous().numpy(), -1, bitorder="little")
    return torch.from_numpy(bits).movedim(-1, 1)


def assert_near(found, expected):
    assert found.shape == expected.shape
    assert (found - expected).abs().max() <= 2e-5 * expected.abs().max()


def problem(route, gradient, samples, inputs, outputs, size, window, stride=(1, 1), padding=(1, 1)):
    """An input, its filters and the reference's result."""
    weight, x = torch.randn(outputs, inputs, *window), torch.randn(samples, inputs, *size)
    expected = reference.convolution(x, weight, stride, padding)
    if gradient:
        x = torch.randn(expected.shape)
        expected = reference.convolution(x, weight, stride, padding, size)
    return x, pack_filters(weight, stride, padding, size, gradient=gradient, route=route), expected


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@each_route
@given(st.data(), st.integers(1, 5), CHANNELS, CHANNELS, pairs(1, 13))
def test_matches_the_reference(route, gradient, data, samples, inputs, outputs, size):
    window = (3, 3) if route == "winograd" else data.draw(pairs(1, 4))
    is_strided = route == "scatter" or (route == "gather" and not gradient)
    stride = data.draw(pairs(1, 5)) if is_strided else (1, 1)
    padding = [data.draw(st.integers(0, side + 1 if is_strided else side - 1)) for side in window]
    assume(all(s + 2 * p >= w for s, p, w in zip(size, padding, window, strict=True)))
    x, filters, expected = problem(
        route, gradient, samples, inputs, outputs, size, window, stride, tuple(padding)
    )
    assert_near(convolution(x, filters).output, expected)


@pytest.mark.parametrize("samples, inputs, outputs, side", [(2, 640, 64, 8), (5, 168, 168, 24)])
def test_winograd_is_accurate_on_deep_layers_and_many_blocks(samples, inputs, outputs, side):
    x, filters, expected = problem(None, False, samples, inputs, outputs, (side, side), (3, 3))
    assert filters.route == "winograd"
    assert_near(convolution(x, filters).output, expected)


@given(st.integers(1, 200), CHANNELS, CHANNELS)
def test_linear_layers(rows, inputs, outputs):
    weight, x, bias = torch.randn(outputs, inputs), torch.randn(rows, inputs), torch.randn(outputs)
    y = convolution(x, pack_filters(weight), bias=bias).output
    assert_near(y, x.double() @ weight.double().t() + bias)
    back = convolution(y, pack_filters(weight, gradient=True)).output
    assert_near(back, y.double() @ weight.double())


@pytest.mark.parametrize("route", [None, "winograd", "gather", "scatter"])
@given(
    CHANNELS,
    pairs(1, 9),
    st.sets(st.sampled_from(["bias", "residual", "scale", "relu", "mask", "late_residual"])),
)
def test_fused_steps(route, channels, size, steps):
    x, filters, plain = problem(route, True, 2, channels, 5, size, (3, 3))
    if route is None:
        x, filters = plain.float(), None
    settings = {
        "bias": torch.randn(channels),
        "residual": torch.randn(plain.shape),
        "scale": torch.randn(channels),
        "relu": True,
        "mask": torch.rand(plain.shape) < 0.5,
        "late_residual": torch.randn(plain.shape),
    }
    settings = {name: settings[name] for name in steps}
    if {"scale", "bias"} <= steps:
        settings["shift"] = torch.randn(channels)
    output, total, signs = reference.epilogue(plain, **settings)
    if "mask" in steps:
        settings["mask"] = packed(settings["mask"])
    found = convolution(x, filters, **settings, keep_sum=True, keep_signs=True)
    assert_near(found.sum, total)
    assert (found.output - output).abs().max() <= 1e-4 * total.abs().max()
    affine = {name: settings.get(name) for name in ("scale", "shift")}
    is_clear = reference.epilogue(total, **affine)[0].abs() > 1e-3
    assert not ((found.signs ^ packed(signs)) & (packed(is_clear) | ~packed(signs | True))).any()


@each_route
@pytest.mark.parametrize("samples, channels, side", [(1, 200, 7), (1, 20, 45), (7, 40, 14)])
def test_bits_depend_on_neither_threads_nor_batch(route, gradient, samples, channels, side):
    stride = (2, 2) if route == "scatter" else (1, 1)
    size = side, side
    x, filters, expected = problem(
        route, gradient, samples, channels, channels, size, (3, 3), stride
    )
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(convolution(x, filters, keep_signs=True))
    finally:
        torch.set_num_threads(threads)
    assert_near(results[0].output, expected)
    for result in results[1:]:
        assert torch.equal(result.output, results[0].output)
        assert torch.equal(result.signs, results[0].signs)
    assert torch.equal(convolution(x[-1:], filters).output, results[0].output[-1:])


@each_route
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_nan_stays_in_its_sample(route, gradient, value):
    x, filters, _ = problem(route, gradient, 3, 11, 11, (5, 6), (3, 3))
    clean = convolution(x, filters, relu=True).output
    x[1] = value
    found = convolution(x, filters, relu=True, keep_signs=True)
    assert torch.equal(found.output[::2], clean[::2]) and found.output[1].isnan().all()
    assert torch.equal(found.signs[1:2], packed(torch.ones(1, 11, 5, 6, dtype=torch.bool)))


def test_an_empty_batch():
    filters = pack_filters(torch.randn(8, 8, 3, 3), input_size=(6, 6))
    assert convolution(torch.zeros(0, 8, 6, 6), filters).output.shape == (0, 8, 4, 4)


@pytest.mark.parametrize(
    "shape, stride, side, gradient, route",
    [
        ((64, 64, 3, 3), 1, 32, True, "winograd"),
        ((64, 64, 3, 3), 1, 1, False, "gather"),
        ((64, 3, 5, 5), 1, 32, False, "gather"),
        ((64, 3, 5, 5), 1, 32, True, "scatter"),
        ((64, 64, 3, 3), 2, 32, False, "gather"),
        ((64, 64, 3, 3), 2, 32, True, "scatter"),
        ((64, 64, 5, 5), 1, 32, True, "gather"),
    ],
)
def test_the_routing_rule(shape, stride, side, gradient, route):
    assert choose_route(shape, (stride, stride), (1, 1), (side, side), gradient) == route


@pytest.mark.parametrize(
    "change, message",
    [
        ({"x": torch.zeros(2, 8, 9, 6)}, "do not fit the filters"),
        ({"x": torch.zeros(2, 7, 6, 6)}, "do not take 7 channels to 8"),
        ({"x": torch.zeros(2, 8, 6, 6).double()}, "must be float32"),
        ({"bias": torch.zeros(7)}, "bias must be 8 contiguous"),
        ({"shift": torch.zeros(8)}, "shift needs a scale"),
        ({"residual": torch.zeros(2, 8, 4, 5)}, "residual has shape"),
        ({"mask": torch.zeros(2, 1, 4, 3, dtype=torch.uint8)}, "a bit for each output"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    filters = pack_filters(torch.randn(8, 8, 3, 3), input_size=(6, 6))
    with pytest.raises(ValueError, match=message):
        convolution(**{"x": torch.zeros(2, 8, 6, 6), "filters": filters, **change})


def test_the_output_may_not_be_an_input():
    x, nothing = torch.zeros(2, 8), [None] * 4
    with pytest.raises(ValueError, match="shares memory with x"):
        dispatch.kernels.convolution_(
            x, None, None, x, None, "none", [], *nothing, True, None, None
        )
