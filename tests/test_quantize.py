"""Making quantized tables: accuracy, size and refusals."""

import pytest
import torch
from torch.testing import assert_close

import torch_lookup_ops as tlo

from_codes = tlo.QuantizedTable.from_codes


def torch_rowwise(table, bits):
    name = "embedding_bag_byte" if bits == 8 else "embedding_bag_4bit"
    packed = getattr(torch.ops.quantized, f"{name}_prepack")(table)
    return getattr(torch.ops.quantized, f"{name}_unpack")(packed)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("width", [2, 16, 128, 1024])
@pytest.mark.parametrize(
    ("centre", "spread"), [(0, 1), (0, 1e-6), (5, 1), (-1000, 1), (1000, 0.01), (1000, 1e-3)]
)
def test_at_least_as_accurate_as_torch(bits, width, centre, spread):
    table = centre + spread * torch.randn(200, width)
    ours = (tlo.quantize(table, bits).dequantize().double() - table).abs()
    theirs = (torch_rowwise(table, bits).double() - table).abs()
    rounding = torch.finfo().eps * table.abs().amax(1)
    half_step = (table.amax(1) - table.amin(1)) / (2**bits - 1) / 2
    assert (ours.amax(1) <= half_step + 2 * rounding).all()
    if width > 2:  # Both store two values exactly, up to rounding.
        assert ours.norm() <= theirs.norm()


@pytest.mark.parametrize("bits", [8, 4])
def test_constant_and_narrow_rows_are_exact(bits):
    constants = torch.tensor([0, -0.1, 1, 3e38, -3.4028234e38, 1e-30, 1e-42, 12345.678])
    narrow = 1e6 + torch.arange(9) / 16
    table = torch.cat([constants[:, None].expand(-1, 9), narrow[None], -narrow[None]])
    assert_close(tlo.quantize(table, bits).dequantize(), table, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.half, torch.bfloat16])
def test_the_largest_values_stay_finite(dtype):
    table = (torch.rand(50, 8).double() * 2 - 1) * torch.finfo(dtype).max
    table[:, 0], table[::2, 1] = torch.finfo(dtype).max, torch.finfo(dtype).min
    restored = tlo.quantize(table.to(dtype)).dequantize()
    assert_close(restored.double(), table, rtol=0, atol=torch.finfo(dtype).max / 100)


@pytest.mark.parametrize("group_size", [1, 4, 7, 100])
def test_each_group_has_its_own_step(group_size):
    table = (torch.randn(5, 3, 10) * 10.0 ** torch.arange(5).view(5, 1, 1)).permute(1, 0, 2)
    quantized = tlo.quantize(torch.nn.Parameter(table), 4, group_size)
    assert not quantized.packed.requires_grad
    error = (quantized.dequantize() - table).abs().flatten(1).split(group_size, 1)
    for values, errors in zip(table.flatten(1).split(group_size, 1), error, strict=True):
        assert (errors.amax(1) <= (values.amax(1) - values.amin(1)) / 30 * 1.001).all()


def test_size():
    table = torch.randn(10, 128)
    assert tlo.quantize(table, 8).nbytes <= 0.27 * table.nbytes
    assert tlo.quantize(table, 4).nbytes <= 0.15 * table.nbytes


@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (3,)])
def test_unusual_shapes(shape):
    table = torch.randn(shape)
    assert_close(tlo.quantize(table).dequantize(), table)
    assert tlo.quantize(table.to("meta")).dequantize().shape == shape


def test_quantizing_needs_no_temporary_of_the_tables_size():
    class Largest(torch.utils._python_dispatch.TorchDispatchMode):
        nbytes = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.is_floating_point():
                self.nbytes = max(self.nbytes, result.nbytes)
            return result

    table = torch.randn(128, 40_000).half().t()
    with Largest() as largest:
        tlo.quantize(table)
    assert 0 < largest.nbytes < table.nbytes / 4


def test_to_codes_undoes_from_codes():
    given = torch.randint(-8, 8, (4, 3, 3), dtype=torch.int8), torch.rand(4, 3), torch.rand(4, 3)
    assert_close(from_codes(*given, bits=4, group_size=4).to_codes(), given, rtol=0, atol=0)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1e300])
def test_values_must_be_finite(value):
    table = torch.zeros(3000, 2, 50, dtype=torch.float64)
    table[2999, 1, 7] = value
    with pytest.raises(ValueError, match=r"table\[2999, 1, 7\] is .*finite"):
        tlo.quantize(table)


CODES = torch.arange(12, dtype=torch.int8).view(3, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tlo.quantize(torch.ones(2, 2), 5), "bits is 5"),
        (lambda: tlo.quantize(torch.ones(2, 2), 8, 0), "group_size is 0"),
        (lambda: tlo.quantize(torch.ones(())), "at least one axis"),
        (lambda: tlo.quantize(CODES), "must be float32"),
        (lambda: from_codes(CODES.int(), 1), "int8 or uint8"),
        (lambda: from_codes(CODES, 1, bits=4), r"codes\[2, 0\] is 8, but must be from -8 to 7"),
        (lambda: from_codes(-CODES, 1, bits=4), r"codes\[2, 1\] is -9"),
        (lambda: from_codes(CODES.byte() * 2, 1, bits=4), "is 16, but must be from 0 to 15"),
        (lambda: from_codes(CODES, torch.ones(4)), r"scale has shape \[4\]"),
        (lambda: from_codes(CODES, torch.ones(3, 2)), "group_size"),
        (lambda: from_codes(CODES, 1, torch.ones(3, 3), group_size=2), r"zero_point .*\[3, 2\]"),
        (lambda: from_codes(CODES, float("nan")), "scale.* finite"),
        (lambda: from_codes(CODES, 1, 1e300), "zero_point.* finite"),
        (lambda: from_codes(CODES, "1"), "real number"),
        (lambda: from_codes(CODES, 1, dtype=torch.int8), "dtype is torch.int8"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
