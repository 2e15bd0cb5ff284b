"""Flash-style Triton kernels for block-sparse attention.

Each program owns one tile of one head and walks through a list of other tiles, STEP slots at a time, as if
they lay end to end. So several small tiles share a step, and a tile's size need not be a power of two.
Every result is summed by one program in a fixed order, which makes the backward pass deterministic.

ROWS and COLUMNS are SLOTS and WIDTH rounded up to powers of two. Logits are in base 2. They are scaled in
fp32 after the product in all three kernels: scaling a half-precision input would round it, and at large
logits the backward pass would then see other weights than the forward pass did.
"""

# Triton reads annotations as instructions, so only compile-time arguments have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _load_rows(matrix, rows, wanted, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.arange(0, COLUMNS)[None, :]
    mask = wanted[:, None]
    if WIDTH < COLUMNS:
        mask &= columns < WIDTH
    return tl.load(matrix + rows[:, None] * WIDTH + columns, mask=mask, other=0.0)


@triton.jit
def _store_tile(matrix, block, SLOTS: tl.constexpr, WIDTH: tl.constexpr):
    rows, columns = tl.arange(0, block.shape[0])[:, None], tl.arange(0, block.shape[1])[None, :]
    mask = (rows < SLOTS) & (columns < WIDTH)
    tl.store(matrix + rows * WIDTH + columns, block.to(matrix.dtype.element_ty), mask=mask)


@triton.jit
def _step(table, start, count, SLOTS: tl.constexpr, STEP: tl.constexpr):
    """For the slots of a step: their tile's entry in a table of `count` tiles, or 0 past it; their offset."""
    if SLOTS % STEP == 0:  # the step lies in one tile, so one scalar load serves
        entry = tl.load(table + start // SLOTS)
        offset = start % SLOTS + tl.arange(0, STEP)
    else:
        slots = start + tl.arange(0, STEP)
        entry = tl.load(table + slots // SLOTS, mask=slots < count * SLOTS, other=0)
        offset = slots % SLOTS
    return entry, offset


@triton.jit(do_not_specialize=["query_tiles", "key_tiles", "listed"])
def forward(
    q_pointer, k_pointer, v_pointer, output_pointer, log_sums_pointer,
    indices_pointer, sizes_pointer, counts_pointer, query_tiles, key_tiles, listed,
    SCALE: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0).to(tl.int64)
    keys_start = tile // query_tiles * key_tiles * SLOTS * WIDTH
    rows = tl.arange(0, ROWS)
    q = _load_rows(q_pointer + tile * SLOTS * WIDTH, rows, rows < SLOTS, WIDTH, COLUMNS)
    count = tl.load(counts_pointer + tile)

    # The first slot of a list is a real token, so the peak is finite from the first step on.
    peak = tl.full([ROWS], -float("inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    output = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, count * SLOTS, STEP):
        key_tile, offset = _step(indices_pointer + tile * listed, start, count, SLOTS, STEP)
        size, _ = _step(sizes_pointer + tile * listed, start, count, SLOTS, STEP)
        keys, real = key_tile * SLOTS + offset, offset < size
        k = _load_rows(k_pointer + keys_start, keys, real, WIDTH, COLUMNS)
        v = _load_rows(v_pointer + keys_start, keys, real, WIDTH, COLUMNS)
        logits = tl.where(real[None, :], tl.dot(q, tl.trans(k)) * (SCALE * LOG2_E), -float("inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        weights = tl.exp2(logits - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        output = tl.dot(weights.to(v.dtype), v, output * decay[:, None])
        peak = new_peak

    total = tl.where(count > 0, total, 1.0)
    _store_tile(output_pointer + tile * SLOTS * WIDTH, output / total[:, None], SLOTS, WIDTH)
    tl.store(log_sums_pointer + tile * SLOTS + rows, peak + tl.log2(total), mask=rows < SLOTS)


@triton.jit(do_not_specialize=["query_tiles", "key_tiles", "listed"])
def backward_queries(
    q_pointer, k_pointer, v_pointer, output_pointer, d_output_pointer, dq_pointer,
    log_sums_pointer, row_means_pointer,
    indices_pointer, sizes_pointer, counts_pointer, query_tiles, key_tiles, listed,
    SCALE: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """dq of one query tile, and for `backward_keys` each row's weighted mean of d_weights."""
    tile = tl.program_id(0).to(tl.int64)
    keys_start = tile // query_tiles * key_tiles * SLOTS * WIDTH
    rows = tl.arange(0, ROWS)
    q = _load_rows(q_pointer + tile * SLOTS * WIDTH, rows, rows < SLOTS, WIDTH, COLUMNS)
    output = _load_rows(output_pointer + tile * SLOTS * WIDTH, rows, rows < SLOTS, WIDTH, COLUMNS)
    d_output = _load_rows(d_output_pointer + tile * SLOTS * WIDTH, rows, rows < SLOTS, WIDTH, COLUMNS)
    row_means = tl.sum(output.to(tl.float32) * d_output.to(tl.float32), 1)
    tl.store(row_means_pointer + tile * SLOTS + rows, row_means, mask=rows < SLOTS)
    log_sums = tl.load(log_sums_pointer + tile * SLOTS + rows, mask=rows < SLOTS, other=0.0)
    count = tl.load(counts_pointer + tile)

    dq = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, count * SLOTS, STEP):
        key_tile, offset = _step(indices_pointer + tile * listed, start, count, SLOTS, STEP)
        size, _ = _step(sizes_pointer + tile * listed, start, count, SLOTS, STEP)
        keys, real = key_tile * SLOTS + offset, offset < size
        k = _load_rows(k_pointer + keys_start, keys, real, WIDTH, COLUMNS)
        v = _load_rows(v_pointer + keys_start, keys, real, WIDTH, COLUMNS)
        logits = tl.where(real[None, :], tl.dot(q, tl.trans(k)) * (SCALE * LOG2_E), -float("inf"))
        weights = tl.exp2(logits - log_sums[:, None])
        d_logits = weights * (tl.dot(d_output, tl.trans(v)) - row_means[:, None])
        dq = tl.dot(d_logits.to(k.dtype), k, dq)
    _store_tile(dq_pointer + tile * SLOTS * WIDTH, dq * SCALE, SLOTS, WIDTH)


@triton.jit(do_not_specialize=["query_tiles", "key_tiles", "listed"])
def backward_keys(
    q_pointer, k_pointer, v_pointer, d_output_pointer, dk_pointer, dv_pointer,
    log_sums_pointer, row_means_pointer,
    readers_pointer, bounds_pointer, sizes_pointer, query_tiles, key_tiles, listed,
    SCALE: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """dk and dv of one key tile, from its readers: the query tiles that list it. Keys are the rows here."""
    tile = tl.program_id(0).to(tl.int64)
    head = tile // key_tiles
    queries_start = head * query_tiles * SLOTS
    rows = tl.arange(0, ROWS)
    real = rows < tl.load(sizes_pointer + tile % key_tiles)
    k = _load_rows(k_pointer + tile * SLOTS * WIDTH, rows, real, WIDTH, COLUMNS)
    v = _load_rows(v_pointer + tile * SLOTS * WIDTH, rows, real, WIDTH, COLUMNS)
    first = tl.load(bounds_pointer + tile + head)  # each head has key_tiles + 1 bounds
    count = tl.load(bounds_pointer + tile + head + 1) - first
    readers_pointer += head * query_tiles * listed + first

    dk = tl.zeros([ROWS, COLUMNS], tl.float32)
    dv = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, count * SLOTS, STEP):
        query_tile, offset = _step(readers_pointer, start, count, SLOTS, STEP)
        queries, reads = query_tile * SLOTS + offset, start + tl.arange(0, STEP) < count * SLOTS
        # Slots past the last reader load zeros throughout, and so add nothing.
        q = _load_rows(q_pointer + queries_start * WIDTH, queries, reads, WIDTH, COLUMNS)
        d_output = _load_rows(d_output_pointer + queries_start * WIDTH, queries, reads, WIDTH, COLUMNS)
        log_sums = tl.load(log_sums_pointer + queries_start + queries, mask=reads, other=0.0)
        row_means = tl.load(row_means_pointer + queries_start + queries, mask=reads, other=0.0)
        logits = tl.where(real[:, None], tl.dot(k, tl.trans(q)) * (SCALE * LOG2_E), -float("inf"))
        weights = tl.exp2(logits - log_sums[None, :])
        dv = tl.dot(weights.to(q.dtype), d_output, dv)
        d_logits = weights * (tl.dot(v, tl.trans(d_output)) - row_means[None, :])
        dk = tl.dot(d_logits.to(q.dtype), q, dk)
    _store_tile(dk_pointer + tile * SLOTS * WIDTH, dk * SCALE, SLOTS, WIDTH)
    _store_tile(dv_pointer + tile * SLOTS * WIDTH, dv, SLOTS, WIDTH)
