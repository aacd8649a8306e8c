"""What every differentiable op must do. A subclass names the op and makes its inputs."""

import json
import math
from pathlib import Path
from typing import ClassVar

import pytest
import torch
import torch.utils.checkpoint
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad

import robustkernels as rk

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
LAYOUTS = ["contiguous", "reversed", "sliced", "offset"]
# Around every SIMD width, and each change of group on the CPU and of team size under CUDA.
WIDTHS = [2, 3, 4, 5, 7, 8, 9, 10, 15, 16, 17, 31, 32, 33, 48, 49, 64, 65, 100, 128, 129, 132, 520]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])
seeds = st.integers(0, 2**31)


def laid_out(tensor, layout):
    """The same values with other strides. Memory between the elements holds NaN."""
    fill = math.nan if tensor.is_floating_point() else 0
    if layout == "reversed":
        order = list(range(tensor.dim()))[::-1]
        return tensor.permute(order).contiguous().permute(order)
    if layout == "sliced":
        wide = tensor.new_full([2 * size + 1 for size in tensor.shape], fill)
        return wide[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)
    if layout == "offset":
        return tensor.new_full([tensor.numel() + 1], fill)[1:].view(tensor.shape).copy_(tensor)
    return tensor.clone()


def placed(inputs, device, dtype=torch.float32, layout="contiguous"):
    return {
        name: laid_out(value.to(device, dtype if value.is_floating_point() else None), layout)
        for name, value in inputs.items()
    }


def floats_of(inputs):
    return [name for name, value in inputs.items() if value.is_floating_point()]


def value_and_gradients(op, inputs, **options):
    """The op's value, then the gradients of a fixed, uneven weighting of that value."""
    leaves = {name: inputs[name].detach().requires_grad_() for name in floats_of(inputs)}
    value = op(**(inputs | leaves), **options)
    weighting = (
        (torch.arange(value.numel(), device=value.device) % 5 - 1.5).view_as(value).to(value)
    )
    return [value.detach(), *torch.autograd.grad(value, list(leaves.values()), weighting)]


def assert_close(actual, expected, slack=1.0):
    """Within float32's working error, relative to the largest entry, plus the final rounding."""
    working = 1e-11 if actual.dtype == torch.float64 else 2e-6
    finite = expected[expected.isfinite()]
    scale = max(1.0, finite.abs().max().item()) if finite.numel() else 1.0
    torch.testing.assert_close(
        actual.double().cpu(),
        expected.cpu(),
        rtol=torch.finfo(actual.dtype).eps,
        atol=working * slack * scale,
        equal_nan=expected.numel() == 1,  # Only the mean of no samples is NaN.
    )


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def allocated_bytes(function):
    """All that PyTorch's CPU allocator hands out during the call."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        function()
    events = profile.profiler.kineto_results.events()
    return sum(max(event.nbytes(), 0) for event in events if event.name() == "[memory]")


class OpTester:
    name: str
    options: ClassVar = {}  # Those that the op needs.
    option_strategies: ClassVar = {}
    reduces = True
    slack = 1.0  # How far the op's conditioning multiplies the working error.

    def make(self, batch, width, branches=3):
        """Random inputs by name, in float32 on the CPU."""
        raise NotImplementedError

    def kernel_arguments(self, inputs):
        """The arguments of the registered op."""
        raise NotImplementedError

    @pytest.fixture(autouse=True)
    def seeded(self):
        torch.manual_seed(0)

    def fused(self, **arguments):
        return getattr(rk, self.name)(**(self.options | arguments))

    def reference(self, **arguments):
        return getattr(rk.reference, self.name)(**(self.options | arguments))

    @property
    def per_sample(self):
        return {"reduction": "none"} if self.reduces else {}

    def compare(self, inputs, slack=1.0, **options):
        actual = value_and_gradients(self.fused, inputs, **options)
        exact = placed(inputs, "cpu", torch.float64)
        expected = value_and_gradients(self.reference, exact, **options)
        for got, wanted in zip(actual, expected, strict=True):
            assert_close(got, wanted, slack * self.slack)
        return actual

    def as_function(self, inputs, which="fused", **options):
        names = floats_of(inputs)

        def function(*values):
            return getattr(self, which)(
                **(inputs | dict(zip(names, values, strict=True))), **options
            )

        return function, tuple(inputs[name].detach().requires_grad_() for name in names)

    def test_matches_the_reference(self, kernel):
        reductions = {"reduction": st.sampled_from(["mean", "sum", "none"])} if self.reduces else {}

        @given(
            seed=seeds,
            batch=st.sampled_from([1, 2, 5, 16, 17, 37]),
            width=st.sampled_from(WIDTHS),
            branches=st.integers(1, 9),
            spread=st.sampled_from([0.3, 1.0, 8.0]),
            dtype=st.sampled_from(DTYPES),
            layout=st.sampled_from(LAYOUTS),
            options=st.fixed_dictionaries(reductions | self.option_strategies),
        )
        def check(seed, batch, width, branches, spread, dtype, layout, options):
            torch.manual_seed(seed)
            inputs = self.make(batch, width, branches)
            inputs |= {name: inputs[name] * spread for name in floats_of(inputs)}
            results = self.compare(placed(inputs, kernel.device, dtype, layout), **options)
            assert all(result.dtype == dtype for result in results)

        check()

    @each_dtype
    def test_every_width(self, kernel, dtype):
        for width in [*WIDTHS, 256, 264, 512, 513, 1024, 1032, 2048, 2052]:
            self.compare(placed(self.make(3, width), kernel.device, dtype), **self.per_sample)

    def test_fifty_thousand_classes(self, kernel):
        branches = 2 if kernel.name == "emulator" else 16
        self.compare(placed(self.make(2, 50_000, branches), kernel.device))

    def test_broadcast_inputs(self, kernel):
        inputs = placed(self.make(1, 12), kernel.device)
        self.compare({name: value.expand(4, *value.shape[1:]) for name, value in inputs.items()})

    def test_empty_batch(self, kernel):
        for reduction in ["mean", "sum", "none"] if self.reduces else [None]:
            options = {"reduction": reduction} if reduction else {}
            self.compare(placed(self.make(0, 10), kernel.device), **options)

    def test_offsets_beyond_32_bits(self, kernel):
        inputs = placed(self.make(2, 16), kernel.device, torch.bfloat16)
        name = floats_of(inputs)[0]
        # Only two rows of this are touched, so a CPU never commits the rest.
        far = inputs[name].new_empty_strided(
            inputs[name].shape, (2**31, *inputs[name].stride()[1:])
        )
        self.compare(inputs | {name: far.copy_(inputs[name])}, **self.per_sample)

    def test_exact_cases(self, kernel):
        cases = json.loads(Path(__file__).with_name("exact_cases.json").read_text())
        cases = [case for case in cases if case["op"] == self.name]
        assert cases
        for case in cases:
            for op in (self.fused, self.reference):
                inputs = {k: torch.tensor(v, device=kernel.device) for k, v in case["args"].items()}
                leaves = [inputs[name].requires_grad_() for name in case["grad"]]
                value = op(**inputs, **case["kwargs"])
                found = torch.cat([g.flatten() for g in torch.autograd.grad(value.sum(), leaves)])
                exact = [
                    torch.tensor(g, dtype=torch.float64).flatten() for g in case["grad"].values()
                ]
                error = value.cpu() - torch.tensor(case["value"], dtype=torch.float64)
                assert error.abs().max() <= case["value_tol"], case["name"]
                assert (found.cpu() - torch.cat(exact)).norm() <= case["grad_tol"], case["name"]

    @pytest.mark.parametrize("width", [6, 200])
    def test_masked_class_is_as_if_absent(self, kernel, width):
        inputs = placed(self.make(5, width), kernel.device)
        masked = inputs | {
            name: torch.nn.functional.pad(inputs[name], (0, 2), value=-math.inf)
            for name in floats_of(inputs)
        }
        value, *gradients = self.compare(masked, **self.per_sample)
        expected = self.fused(**inputs, **self.per_sample)
        assert_close(value if self.reduces else value[:, :-2], expected.double(), self.slack)
        assert all((gradient[..., -2:] == 0).all() for gradient in gradients)

    @pytest.mark.parametrize("width", [5, 200])
    def test_nan_shows_in_its_own_sample_alone(self, kernel, width):
        inputs = placed(self.make(4, width), kernel.device)
        clean = value_and_gradients(self.fused, inputs, **self.per_sample)
        for name in floats_of(inputs):
            for column in (0, width - 1, int(inputs.get("labels", [1] * 4)[2])):
                spoilt = inputs[name].clone()
                spoilt[2].view(-1)[column] = math.nan
                results = value_and_gradients(
                    self.fused, inputs | {name: spoilt}, **self.per_sample
                )
                assert results[0][2].isnan().all()
                assert results[1 + floats_of(inputs).index(name)][2].isnan().any()
                for result, expected in zip(results, clean, strict=True):
                    assert_identical(result[[0, 1, 3]], expected[[0, 1, 3]])

    @pytest.mark.parametrize("width", [10, 200])
    def test_sample_does_not_depend_on_its_batch(self, kernel, width):
        inputs = placed(self.make(21, width), kernel.device)
        alone = {name: value[20:].clone() for name, value in inputs.items()}
        together = self.fused(**inputs, **self.per_sample)
        assert_identical(self.fused(**alone, **self.per_sample), together[20:])

    @pytest.mark.parametrize("batch, width", [(3000, 10), (300, 300), (3, 70_000)])
    def test_same_bits_on_every_run_and_thread_count(self, device, batch, width):
        inputs = placed(self.make(batch, width), device)
        first, threads = self.compare(inputs), torch.get_num_threads()
        try:
            for count in (1, 2, 3):
                torch.set_num_threads(count)
                assert_identical(value_and_gradients(self.fused, inputs), first)
        finally:
            torch.set_num_threads(threads)

    def test_first_and_second_derivatives(self, device):
        inputs = placed(self.make(2, 5), device, torch.float64)
        for options in ({}, self.per_sample):
            function, leaves = self.as_function(inputs, **options)
            assert torch.autograd.gradcheck(function, leaves)
            assert torch.autograd.gradgradcheck(function, leaves)
            plain = torch.autograd.grad(function(*leaves).sum(), leaves)
            recorded = torch.autograd.grad(function(*leaves).sum(), leaves, create_graph=True)
            torch.testing.assert_close(recorded, plain)

    def test_function_transforms_are_right_or_raise(self, device):
        function, leaves = self.as_function(placed(self.make(2, 5), device, torch.float64))
        tangents = tuple(torch.randn_like(leaf) for leaf in leaves)
        gradients = torch.autograd.grad(function(*leaves).sum(), leaves)
        _, derivative = torch.func.jvp(lambda *xs: function(*xs).sum(), leaves, tangents)
        expected = sum((g * t).sum() for g, t in zip(gradients, tangents, strict=True))
        torch.testing.assert_close(derivative, expected)
        batched = torch.func.vmap(function)(*[leaf.expand(2, *leaf.shape) for leaf in leaves])
        torch.testing.assert_close(batched[1], function(*leaves))
        with forward_ad.dual_level(), pytest.raises(NotImplementedError):
            function(*map(forward_ad.make_dual, leaves, tangents))

    def test_repeated_backward(self, device):
        function, leaves = self.as_function(placed(self.make(4, 10), device))
        total = function(*leaves).sum()
        first = torch.autograd.grad(total, leaves, retain_graph=True)
        kept = [gradient.clone() for gradient in first]
        for gradient in first:
            gradient.zero_()
        assert_identical(list(torch.autograd.grad(total, leaves)), kept)

    def test_vectorised_jacobian_and_checkpointing(self, device):
        function, leaves = self.as_function(placed(self.make(3, 5), device), **self.per_sample)
        jacobian = torch.autograd.functional.jacobian
        assert_identical(jacobian(function, leaves, vectorize=True), jacobian(function, leaves))
        total = torch.utils.checkpoint.checkpoint(function, *leaves, use_reentrant=False).sum()
        expected = torch.autograd.grad(3 * function(*leaves).sum(), leaves)
        assert_identical(torch.autograd.grad(3 * total, leaves), expected)

    def test_changed_input_is_noticed(self, device):
        function, leaves = self.as_function(placed(self.make(4, 10), device))
        total = function(*leaves).sum()
        leaves[0].detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            total.backward()

    def test_without_autograd(self, kernel):
        function, leaves = self.as_function(placed(self.make(4, 10), kernel.device))
        expected = function(*leaves).detach()
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert_identical(function(*leaves), expected)

    def test_opcheck(self, device):
        inputs = placed(self.make(4, 10), device, layout="reversed")
        inputs |= {name: inputs[name].requires_grad_() for name in floats_of(inputs)}
        op = getattr(torch.ops.robustkernels, self.name).default
        results = torch.library.opcheck(op, self.kernel_arguments(inputs))
        assert set(results.values()) == {"SUCCESS"}

    def test_compiles_to_one_graph(self, device):
        torch.compiler.reset()
        op = getattr(rk, self.name)
        compiled = torch.compile(lambda **inputs: op(**inputs, **self.options), fullgraph=True)
        for batch in (4, 7):
            inputs = placed(self.make(batch, 10), device)
            expected = value_and_gradients(self.fused, inputs)
            assert_identical(value_and_gradients(compiled, inputs), expected)

    def test_loss_scale_applies_before_rounding_to_float16(self, device):
        inputs = placed(self.make(64, 10), device, torch.float16)
        function, leaves = self.as_function(inputs)
        with torch.autocast(device, torch.float16):
            value = function(*leaves)
        assert value.dtype == torch.float32
        # Unscaled, this gradient is below float16's smallest number.
        scaler = torch.amp.GradScaler(device, init_scale=2.0**30)
        scaler.scale(value.sum() * 2.0**-30).backward()
        exact, exact_leaves = self.as_function(placed(inputs, "cpu", torch.float64), "reference")
        exact(*exact_leaves).sum().backward()
        for leaf, exact_leaf in zip(leaves, exact_leaves, strict=True):
            assert_close(leaf.grad, exact_leaf.grad, self.slack)

    def test_allocates_only_gradients(self):
        function, leaves = self.as_function(placed(self.make(64, 1000), "cpu", layout="sliced"))
        value = function(*leaves)
        upstream = torch.ones_like(value)
        used = allocated_bytes(lambda: torch.autograd.grad(function(*leaves), leaves, upstream))
        gradients = sum(leaf.nbytes for leaf in leaves)
        assert gradients <= used - value.nbytes <= 1.05 * gradients

    def test_device_without_kernels_uses_the_reference(self):
        inputs = self.make(4, 10)
        value = self.fused(**placed(inputs, "meta"), **self.per_sample)
        assert value.is_meta and value.shape == self.fused(**inputs, **self.per_sample).shape

    def refuses(self, argument, error=ValueError, **arguments):
        with pytest.raises(error, match=rf"^{self.name}: .*{argument}"):
            self.fused(**arguments)

    def test_wrong_tensors_are_named(self, device):
        inputs = placed(self.make(4, 10), device)
        for name, value in inputs.items():
            self.refuses(name, TypeError, **(inputs | {name: value.tolist()}))
            self.refuses(name, **(inputs | {name: value.flatten()[0]}))
            self.refuses(name, **(inputs | {name: value.bool()}))
            if len(inputs) > 1:
                self.refuses(name, **(inputs | {name: value[:3]}))
            if len(inputs) > 1 and device == "cuda":
                self.refuses(name, **(inputs | {name: value.cpu()}))
            if name in ("labels", "reference"):
                self.refuses(name, **(inputs | {name: value.to("meta")}))


class LossTester(OpTester):
    def test_unknown_reduction(self):
        self.refuses("reduction", **self.make(4, 10), reduction="batchmean")


class LabelledLossTester(LossTester):
    @pytest.mark.parametrize("dtype", [torch.int32, torch.uint8])
    def test_narrow_labels(self, kernel, dtype):
        inputs = placed(self.make(4, 10), kernel.device)
        narrow = inputs | {"labels": inputs["labels"].to(dtype)}
        assert_identical(self.fused(**narrow), self.fused(**inputs))

    @pytest.mark.parametrize("label", [-100, -1, 10, 2**32 + 1])
    def test_label_out_of_range(self, kernel, label):
        if kernel.name == "cuda":
            pytest.skip("a device-side assert ends the process: see test_gpu.py")
        inputs = self.make(4, 10)
        inputs["labels"][2] = label
        self.refuses("labels", ValueError if kernel.checks_values else RuntimeError, **inputs)

    def test_soft_labels_are_refused(self):
        self.refuses("soft labels", **(self.make(4, 10) | {"labels": torch.rand(4, 10)}))

    @pytest.mark.parametrize("gap", [-200.0, 30.0, 200.0])
    def test_confident_predictions(self, kernel, gap):
        inputs = self.make(3, 10)
        inputs["logits"][torch.arange(3), ..., inputs["labels"]] += gap
        self.compare(placed(inputs, kernel.device), **self.per_sample)


class BranchTests:
    """For ops on [batch, branches, classes] logits."""

    @pytest.mark.parametrize("branches", [16, 33, 64])
    def test_many_branches(self, kernel, branches):
        for classes in (3, 130):
            self.compare(placed(self.make(2, classes, branches), kernel.device))

    def test_sequence_of_branches(self, device):
        inputs = placed(self.make(4, 10), device)
        listed = inputs | {"logits": list(inputs["logits"].unbind(1))}
        assert_identical(self.fused(**listed), self.fused(**inputs))

    def test_wrong_branches(self):
        inputs = self.make(4, 10)
        ragged = [torch.zeros(4, 10), torch.zeros(4, 9)]
        for logits in ([], ragged, torch.zeros(4, 10), torch.zeros(4, 0, 10), torch.zeros(4, 3, 1)):
            self.refuses("logits", **(inputs | {"logits": logits}))
        self.refuses("1 to 64 branches", **self.make(4, 10, 65))
