"""Triton kernels for the folded modules, in bfloat16 or float16. Sums are in float32.

A channels-last feature map is a (row_count, C) matrix with one row per position. Upper-case parameters are compile-time
constants. PADDED is C rounded up to a power of two, and loads beyond C are masked, so the kernels read the modules' own
parameters and no copy of a weight is kept.
"""

# mypy: ignore-errors

import triton
import triton.language as tl
from triton import knobs  # an ImportError before Triton 3.4, which disables the kernels

IS_INTERPRETED = tl.constexpr(knobs.runtime.interpret)


@triton.jit
def _load_tile(pointer, rows, columns, row_count, COLUMN_COUNT: tl.constexpr):
    """matrix[rows, columns] of a contiguous matrix, with zeros beyond its edges."""
    mask = (rows < row_count)[:, None] & (columns < COLUMN_COUNT)[None, :]
    return tl.load(pointer + rows[:, None] * COLUMN_COUNT + columns[None, :], mask, 0.0)


@triton.jit
def _store_tile(pointer, rows, columns, row_count, COLUMN_COUNT: tl.constexpr, values):
    mask = (rows < row_count)[:, None] & (columns < COLUMN_COUNT)[None, :]
    tl.store(pointer + rows[:, None] * COLUMN_COUNT + columns[None, :], values, mask)


@triton.jit
def _load_vector(pointer, columns, LENGTH: tl.constexpr):
    """vector[None, columns] in float32, with zeros beyond its end."""
    return tl.load(pointer + columns[None, :], columns[None, :] < LENGTH, 0.0).to(tl.float32)


@triton.jit
def _load_repeated(pointer, rows, columns, LENGTH: tl.constexpr):
    """`_load_vector` for each of `rows`. It gets the register layout of a loaded tile, which spares a conversion."""
    offsets = tl.broadcast_to(columns[None, :], rows.shape[0], columns.shape[0])
    return tl.load(pointer + offsets, offsets < LENGTH, 0.0).to(tl.float32)


@triton.jit
def _apply_gelu(x):
    """A tanh form within 3.1e-4 of the exact GELU. A GPU has an instruction for tanh, and none for erf."""
    argument = x * (0.79973199 + 0.03489978 * (x * x))
    if IS_INTERPRETED:
        tanh = 2 * tl.sigmoid(2 * argument) - 1
    else:
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [argument], tl.float32, True, 1)
    half = 0.5 * x
    return half + half * tanh


@triton.jit
def _apply_linear(x, weight_ptr, bias_ptr, columns, C: tl.constexpr, OUT: tl.constexpr):
    """(x · weight + bias)[:, columns]. With `+`, the compiler would copy the bias into the accumulator first."""
    weight = _load_tile(weight_ptr, tl.arange(0, x.shape[1]), columns, C, OUT)
    return tl.fma(tl.dot(x, weight), 1.0, _load_vector(bias_ptr, columns, OUT))


@triton.jit
def _is_inside(top, left, height, width):
    return (top >= 0) & (top < height) & (left >= 0) & (left < width)


@triton.jit(do_not_specialize=["strip_count", "height", "width"])
def depthwise_kernel(
    x_ptr, y_ptr, weight_ptr, strip_count, height, width,
    C: tl.constexpr, BLOCK_STRIPS: tl.constexpr, STRIP_HEIGHT: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A depthwise 3×3 convolution with a stride and a padding of 1, on STEP channels of BLOCK_STRIPS strips.

    A strip is a column of STRIP_HEIGHT positions, in which each loaded value contributes to three outputs.
    """
    channels = tl.program_id(0) % tl.cdiv(C, STEP) * STEP + tl.arange(0, STEP)
    strips = tl.program_id(0) // tl.cdiv(C, STEP) * BLOCK_STRIPS + tl.arange(0, BLOCK_STRIPS)[:, None]
    strips_per_column = tl.cdiv(height, STRIP_HEIGHT)
    image = strips // width // strips_per_column
    top, left = strips // width % strips_per_column * STRIP_HEIGHT, strips % width
    offsets = ((image * height + top) * width + left) * C + channels[None, :]
    mask = (strips < strip_count) & (channels < C)[None, :]
    weights = _load_tile(weight_ptr, channels, tl.arange(0, 16), C, 9).to(tl.float32)
    taps, outputs = (), ()
    for tap in tl.static_range(9):
        taps += (tl.sum(tl.where(tl.arange(0, 16)[None, :] == tap, weights, 0.0), 1)[None, :],)
    above, current = tl.zeros(offsets.shape, tl.float32), tl.zeros(offsets.shape, tl.float32)
    for dy in tl.static_range(-1, STRIP_HEIGHT + 1):
        below = tl.zeros(offsets.shape, tl.float32)
        for dx in tl.static_range(-1, 2):
            is_inside = mask & _is_inside(top + dy, left + dx, height, width)
            x = tl.load(x_ptr + offsets + (dy * width + dx) * C, is_inside, 0.0).to(tl.float32)
            above, current, below = above + x * taps[7 + dx], current + x * taps[4 + dx], below + x * taps[1 + dx]
        outputs += (above.to(y_ptr.dtype.element_ty),)
        above, current = current, below
    for dy in tl.static_range(STRIP_HEIGHT):  # an earlier store could alias x, and would delay the loads after it
        tl.store(y_ptr + offsets + dy * width * C, outputs[dy + 2], mask & (top + dy < height))


@triton.jit(do_not_specialize=["row_count", "height", "width"])
def convolution_kernel(
    x_ptr, y_ptr, weight_ptr, bias_ptr, row_count, height, width,
    C: tl.constexpr, OUT: tl.constexpr, GELU: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A 3×3 convolution with a stride of 2 and a padding of 1, as a matmul with the (OUT, 9 C) channels-last weight."""
    rows = tl.program_id(0) // tl.cdiv(OUT, BLOCK_COLUMNS) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(0) % tl.cdiv(OUT, BLOCK_COLUMNS) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    out_height, out_width = tl.cdiv(height, 2), tl.cdiv(width, 2)
    top, left = (rows // out_width % out_height * 2 - 1)[:, None], (rows % out_width * 2 - 1)[:, None]
    corners = ((rows // (out_width * out_height))[:, None] * height + top) * width + left
    y = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for first in range(0, 9 * C, STEP):
        inner = first + tl.arange(0, STEP)
        if C % STEP == 0:  # one tap per step, so that the compiler can prove that the loads are contiguous
            tap, channels = first // C, tl.multiple_of(first % C, STEP) + tl.arange(0, STEP)[None, :]
        else:
            tap, channels = inner[None, :] // C, inner[None, :] % C
        dy, dx = tap // 3, tap % 3
        mask = _is_inside(top + dy, left + dx, height, width) & (tap < 9) & (rows < row_count)[:, None]
        x = tl.load(x_ptr + (corners + dy * width + dx) * C + channels, mask, 0.0)
        y = tl.dot(x, _load_tile(weight_ptr, columns, inner, OUT, 9 * C).T, y)
    y += _load_vector(bias_ptr, columns, OUT)
    _store_tile(y_ptr, rows, columns, row_count, OUT, _apply_gelu(y) if GELU else y)


@triton.jit(do_not_specialize=["row_count"])
def linear_kernel(
    x_ptr, y_ptr, weight_ptr, bias_ptr, shortcut_ptr, row_count,
    C: tl.constexpr, OUT: tl.constexpr, GELU: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """x · weight + bias, and then its GELU or else its sum with the shortcut."""
    rows = tl.program_id(0) // tl.cdiv(OUT, BLOCK_COLUMNS) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(0) % tl.cdiv(OUT, BLOCK_COLUMNS) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    y = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for first in range(0, C, STEP):
        inner = first + tl.arange(0, STEP)
        y = tl.dot(_load_tile(x_ptr, rows, inner, row_count, C), _load_tile(weight_ptr, inner, columns, C, OUT), y)
    y += _load_vector(bias_ptr, columns, OUT)
    if GELU:
        y = _apply_gelu(y)
    else:
        y += _load_tile(shortcut_ptr, rows, columns, row_count, OUT)
    _store_tile(y_ptr, rows, columns, row_count, OUT, y)


@triton.jit(do_not_specialize=["row_count"])
def mlp_kernel(
    x_ptr, y_ptr, z_ptr, w1_ptr, b1_ptr, w2_ptr, b2_ptr, row_count,
    C: tl.constexpr, PADDED: tl.constexpr, HIDDEN: tl.constexpr, BLOCK_ROWS: tl.constexpr, STEP: tl.constexpr,
    PRELOAD: tl.constexpr,
):  # fmt: skip
    """x + GELU(z · W1 + b1) · W2 + b2. The hidden values exist only in registers, STEP columns at a time."""
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    rows, channels = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), tl.arange(0, PADDED)
    z = _load_tile(z_ptr, rows, channels, row_count, C)
    if PRELOAD:
        y = _load_tile(x_ptr, rows, channels, row_count, C).to(tl.float32)
    else:
        y = tl.zeros((BLOCK_ROWS, PADDED), tl.float32)
    for first in range(0, HIDDEN, STEP):
        inner = first + tl.arange(0, STEP)
        hidden = _apply_linear(z, w1_ptr, b1_ptr, inner, C, HIDDEN)
        y = tl.dot(_apply_gelu(hidden).to(dtype), _load_tile(w2_ptr, inner, channels, HIDDEN, C), y)
    y = (y + _load_vector(b2_ptr, channels, C)).to(dtype)
    if not PRELOAD:
        y += _load_tile(x_ptr, rows, channels, row_count, C)
    _store_tile(y_ptr, rows, channels, row_count, C, y)


@triton.jit(do_not_specialize=["position_count", "split_size"])
def pooling_kernel(
    x_ptr, partials_ptr, gain_ptr, shift_ptr, query_ptr, bound_scale_ptr, logit_scale_ptr,
    position_count, split_size,
    C: tl.constexpr, PADDED: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    """Pool `split_size` positions of one image into five rows of `partials`.

    They are Σz, Σz², max z, ESA's weighted sum, and the log-sum-exp of its logits. Each row of the tile has its own
    online softmax, so the loop has no reduction across rows.
    """
    image, split = tl.program_id(0), tl.program_id(1)
    local_rows, channels = tl.arange(0, BLOCK_ROWS), tl.arange(0, PADDED)
    gain, shift = _load_repeated(gain_ptr, local_rows, channels, C), _load_repeated(shift_ptr, local_rows, channels, C)
    query = _load_repeated(query_ptr, local_rows, channels, C)
    bound_scale = _load_repeated(bound_scale_ptr, local_rows, channels, C)
    logit_scale = tl.load(logit_scale_ptr).to(tl.float32)
    bound, logit_bound = bound_scale * bound_scale, logit_scale * logit_scale
    total = tl.zeros((BLOCK_ROWS, PADDED), tl.float32)
    squares, maximum, numerator = total, total - float("inf"), total
    denominator = tl.zeros((BLOCK_ROWS, 1), tl.float32)
    max_logit = denominator - 1e30
    x_ptr += (image * position_count + split * split_size) * C
    row_count = tl.minimum(split_size, position_count - split * split_size)
    for first in tl.range(0, row_count, BLOCK_ROWS, num_stages=3):
        rows = first + local_rows
        is_valid = rows[:, None] < row_count
        z = tl.where(is_valid, _load_tile(x_ptr, rows, channels, row_count, C).to(tl.float32) * gain + shift, 0.0)
        total, squares, maximum = total + z, squares + z * z, tl.where(is_valid, tl.maximum(maximum, z), maximum)
        factor = tl.rsqrt(1 + tl.sum(z * z * bound, 1, keep_dims=True))
        logit = tl.sum(z * query, 1, keep_dims=True) * factor
        logit = tl.where(is_valid, logit * tl.rsqrt(1 + logit * logit * logit_bound), -float("inf"))
        new_max = tl.maximum(max_logit, logit)
        rescale, score = tl.exp(max_logit - new_max), tl.exp(logit - new_max)
        numerator, denominator = numerator * rescale + z * (score * factor), denominator * rescale + score
        max_logit = new_max
    rescale = tl.exp(max_logit - tl.max(max_logit))
    normalizer = tl.sum(denominator * rescale)
    partials_ptr += (image * tl.num_programs(1) + split) * 5 * PADDED
    tl.store(partials_ptr + channels, tl.sum(total, 0))
    tl.store(partials_ptr + PADDED + channels, tl.sum(squares, 0))
    tl.store(partials_ptr + 2 * PADDED + channels, tl.max(maximum, 0))
    tl.store(partials_ptr + 3 * PADDED + channels, tl.sum(numerator * rescale, 0) / normalizer)
    tl.store(partials_ptr + 4 * PADDED, tl.max(max_logit) + tl.log(normalizer))


@triton.jit
def _compute_gate(
    pointers, is_valid, a_ptr, w1_ptr, w2_ptr, position_count, C: tl.constexpr, PADDED: tl.constexpr, STEP: tl.constexpr
):
    dtype: tl.constexpr = a_ptr.dtype.element_ty
    channels, nodes = tl.arange(0, PADDED), tl.arange(0, 16)
    mean = tl.sum(tl.load(pointers, is_valid, 0.0), 0, keep_dims=True) / position_count
    squares = tl.sum(tl.load(pointers + PADDED, is_valid, 0.0), 0, keep_dims=True) / position_count
    maximum = tl.max(tl.load(pointers + 2 * PADDED, is_valid, -float("inf")), 0, keep_dims=True)
    deviation = tl.sqrt(tl.maximum(squares - mean * mean, 0.0) + 1e-5)
    w1_ptr += 3 * nodes[:, None]
    features = (tl.load(w1_ptr) * mean + tl.load(w1_ptr + 1) * maximum + tl.load(w1_ptr + 2) * deviation).to(dtype)
    logits = tl.zeros((16, PADDED), tl.float32)
    for first in range(0, C, STEP):
        inner = first + tl.arange(0, STEP)
        hidden = _apply_gelu(tl.dot(features, _load_tile(a_ptr, channels, inner, C, C)))
        logits = tl.dot(hidden.to(dtype), _load_tile(a_ptr, inner, channels, C, C), logits)
    return tl.sigmoid(tl.sum(logits * tl.load(w2_ptr + nodes[:, None]), 0, keep_dims=True))


@triton.jit(do_not_specialize=["position_count", "split_count"])
def vectors_kernel(
    partials_ptr, vectors_ptr, a_ptr, w1_ptr, w2_ptr, wk_ptr, bk_ptr, bound_scale_ptr,
    position_count, split_count,
    C: tl.constexpr, PADDED: tl.constexpr, SPLITS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """From one image's `partials`, DCA's gate into vectors[image, 0] or ESA's context into vectors[image, 1]."""
    image, branch = tl.program_id(0), tl.program_id(1)
    splits, channels = tl.arange(0, SPLITS)[:, None], tl.arange(0, PADDED)
    partials_ptr += (image * split_count + splits) * 5 * PADDED
    is_valid = splits < split_count
    if branch == 0:
        vector = _compute_gate(
            partials_ptr + channels[None, :], is_valid, a_ptr, w1_ptr, w2_ptr, position_count, C, PADDED, STEP
        )
    else:
        logits = tl.load(partials_ptr + 4 * PADDED, is_valid, -float("inf"))
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
        products = tl.zeros((SPLITS, PADDED), tl.float32)
        for first in range(0, C, STEP):
            inner = first + tl.arange(0, STEP)
            pooled = tl.load(partials_ptr + 3 * PADDED + inner[None, :], is_valid, 0.0).to(wk_ptr.dtype.element_ty)
            products = tl.dot(pooled, _load_tile(wk_ptr, inner, channels, C, C), products)
        key = tl.sum(products * scores, 0, keep_dims=True) + _load_vector(bk_ptr, channels, C)
        scaled_key = key * _load_vector(bound_scale_ptr, channels, C)
        vector = key * tl.rsqrt(1 + tl.sum(scaled_key * scaled_key))
    tl.store(vectors_ptr + (2 * image + branch) * C + channels[None, :], vector, channels[None, :] < C)


@triton.jit(do_not_specialize=["row_count", "position_count"])
def attention_kernel(
    x_ptr, y_ptr, vectors_ptr, gain_ptr, shift_ptr, wv_ptr, bv_ptr, we_ptr, wd_ptr, bias_ptr,
    row_count, position_count,
    C: tl.constexpr, PADDED: tl.constexpr, BLOCK_ROWS: tl.constexpr, STEP: tl.constexpr, PRELOAD: tl.constexpr,
):  # fmt: skip
    """x + (z * gate) · Wd + (context * (z · Wv + bv)) · We + bias."""
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    rows, channels = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), tl.arange(0, PADDED)
    gate_rows, vector_count = rows // position_count * 2, row_count // position_count * 2
    x = _load_tile(x_ptr, rows, channels, row_count, C)
    z = x.to(tl.float32) * _load_repeated(gain_ptr, rows, channels, C) + _load_repeated(shift_ptr, rows, channels, C)
    z = z.to(dtype)
    y = x.to(tl.float32) if PRELOAD else tl.zeros((BLOCK_ROWS, PADDED), tl.float32)
    for first in range(0, C, STEP):
        inner = first + tl.arange(0, STEP)
        values = _apply_linear(z, wv_ptr, bv_ptr, inner, C, C)
        values *= _load_tile(vectors_ptr, gate_rows + 1, inner, vector_count, C)
        y = tl.dot(values.to(dtype), _load_tile(we_ptr, inner, channels, C, C), y)
    for first in range(0, C, STEP):
        inner = first + tl.arange(0, STEP)
        gated = _load_tile(x_ptr, rows, inner, row_count, C).to(tl.float32)
        gated = gated * _load_vector(gain_ptr, inner, C) + _load_vector(shift_ptr, inner, C)
        gated *= _load_tile(vectors_ptr, gate_rows, inner, vector_count, C)
        y = tl.dot(gated.to(dtype), _load_tile(wd_ptr, inner, channels, C, C), y)
    y = (y + _load_vector(bias_ptr, channels, C)).to(dtype)
    if not PRELOAD:
        y += _load_tile(x_ptr, rows, channels, row_count, C)
    _store_tile(y_ptr, rows, channels, row_count, C, y)
