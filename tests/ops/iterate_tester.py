"""What the in-place steps of the minimal-norm attacks must all do. A subclass makes the inputs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.tester import (
    LAYOUTS,
    WIDTHS,
    allocated_bytes,
    assert_close,
    assert_identical,
    placed,
    seeds,
)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


class IterateTester:
    """`fused` and `reference` are the two forms of the op."""

    option_strategy = st.just({})
    slack = 1.0

    def make(self, batch, width):
        """Tensors by name in the op's order, in float32 on the CPU. A `c` is passed by keyword."""
        raise NotImplementedError

    def kernel_settings(self):
        """The registered op's arguments between those tensors and the bounds."""
        raise NotImplementedError

    @pytest.fixture(autouse=True)
    def seeded(self):
        torch.manual_seed(0)

    def call(self, op, inputs, **options):
        tensors = [value for name, value in inputs.items() if name != "c"]
        weight = {"c": inputs["c"]} if "c" in inputs else {}
        return as_tuple(op(*tensors, **weight, **(self.options | options)))

    def compare(self, inputs, **options):
        exact = {name: value.clone() for name, value in inputs.items()}
        expected = self.call(self.reference, exact, **options)
        results = self.call(self.fused, inputs, **options)
        pairs = zip((*results, *inputs.values()), (*expected, *exact.values()), strict=True)
        for got, wanted in pairs:
            if got.is_floating_point():
                assert_close(got, wanted.double(), self.slack)
            else:
                assert_identical(got, wanted)

    def test_matches_the_reference(self, kernel):
        @given(
            seed=seeds,
            batch=st.sampled_from([1, 2, 9]),
            width=st.sampled_from([1, *WIDTHS]),
            dtype=st.sampled_from([torch.float32, torch.float32, torch.float64]),
            layout=st.sampled_from(LAYOUTS),
            has_mask=st.booleans(),
            bounds=st.sampled_from([(0, 1), None, (0, None), "features"]),
            options=self.option_strategy,
        )
        def check(seed, batch, width, dtype, layout, has_mask, bounds, options):
            torch.manual_seed(seed)
            inputs = placed(self.make(batch, width), kernel.device, dtype, layout)
            mask = (torch.rand(batch, width) < 0.7).to(kernel.device) if has_mask else None
            if bounds == "features":
                room = torch.rand(1, width).round().to(kernel.device, dtype)
                bounds = -room, 1 + room
            self.compare(inputs, bounds=bounds, mask=mask, **options)

        check()

    def test_long_rows(self, kernel):
        self.compare(
            placed(self.make(2, 20_000 if kernel.name == "emulator" else 300_000), kernel.device)
        )

    def test_empty_batch(self, kernel):
        results = self.call(self.fused, placed(self.make(0, 8), kernel.device))
        assert all(len(result) == 0 for result in results)

    def test_sample_does_not_depend_on_its_batch(self, kernel):
        inputs = placed(self.make(21, 50), kernel.device)
        alone = {name: value[20:].clone() for name, value in inputs.items()}
        self.call(self.fused, inputs), self.call(self.fused, alone)
        assert_identical(alone, {name: value[20:] for name, value in inputs.items()})

    def test_allocates_no_row(self):
        inputs = self.make(8, 1000)
        assert allocated_bytes(lambda: self.call(self.fused, inputs)) < 1000

    def test_autograd_hears_of_the_write(self, device):
        inputs = placed(self.make(2, 8), device)
        total = (torch.ones((), device=device, requires_grad=True) * inputs["x_adv"]).sum()
        self.call(self.fused, inputs)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            total.backward()
        with pytest.raises(RuntimeError, match="x_adv requires grad"):
            self.call(self.fused, inputs | {"x_adv": inputs["x_adv"].requires_grad_()})

    def test_opcheck(self, device):
        op = getattr(torch.ops.robustkernels, self.fused.__name__).default
        tensors = placed(self.make(4, 10), device).values()
        arguments = *tensors, *self.kernel_settings(), 0.0, None, 1.0, None, None
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}

    def refuses(self, message, inputs, error=ValueError, **options):
        with pytest.raises(error, match=rf"^{self.fused.__name__}: .*{message}"):
            self.call(self.fused, inputs, **options)

    def test_wrong_tensors_are_named(self):
        inputs = self.make(4, 10)
        for name in list(inputs)[1:]:
            self.refuses(name, inputs | {name: inputs[name][:3]})
        self.refuses("x_adv", inputs | {"x_adv": inputs["x_adv"].tolist()}, TypeError)
        self.refuses("float32 or float64", inputs | {"x_adv": inputs["x_adv"].half()})
        other = list(inputs.values())[1]
        self.refuses("shares memory", inputs | {"x_adv": other.flatten(1)[:, :10]})
