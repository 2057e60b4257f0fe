"""Between stored and computed numbers.

bfloat16 is converted by its bits, because Triton's interpreter rounds it wrongly, and the code that
is tested there should be the code that runs.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def float_of(bits: int) -> tl.dtype:
    """Arguments carry no dtype, since Triton fails to write one as JSON for its compile hooks."""
    return tl.float64 if bits == 64 else tl.float32


@triton.jit
def widened(values: tl.tensor) -> tl.tensor:
    """In the accumulator dtype."""
    if values.dtype == tl.bfloat16:
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        wide = bits.to(tl.float32, bitcast=True)
    elif values.dtype == tl.float64:
        wide = values
    else:
        wide = values.to(tl.float32)
    return wide


@triton.jit
def rounded(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """To the nearest value, with ties to even."""
    if tl.bfloat16 == DTYPE:
        bits = values.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        narrow = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        narrow = values.to(DTYPE)
    return narrow


@triton.jit
def rounded_at_random(values: tl.tensor, DTYPE: tl.constexpr, chance: tl.tensor) -> tl.tensor:
    """To one of two half-precision neighbours, without bias if `chance` is uniform in [0, 1)."""
    nearest = rounded(values, DTYPE)
    near, bits = widened(nearest), nearest.to(tl.int16, bitcast=True)
    other = (bits + tl.where(tl.abs(values) > tl.abs(near), 1, -1)).to(tl.int16)
    gap = widened(other.to(DTYPE, bitcast=True)) - near
    # The comparison is false for a value that is exact, not finite or too large.
    moves = chance * tl.abs(gap) < tl.abs(values - near)
    return tl.where(moves, other, bits).to(DTYPE, bitcast=True)


@triton.jit
def divided(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Correctly rounded. On a GPU, float32 `/` is only approximate."""
    dividend, divisor = tl.broadcast(dividend, tl.cast(divisor, dividend.dtype))
    return dividend / divisor if dividend.dtype == tl.float64 else tl.div_rn(dividend, divisor)


@triton.jit
def square_root(values: tl.tensor) -> tl.tensor:
    """Correctly rounded. On a GPU, float32 tl.sqrt is approximate and flushes tiny numbers."""
    return tl.sqrt(values) if values.dtype == tl.float64 else tl.sqrt_rn(values)
