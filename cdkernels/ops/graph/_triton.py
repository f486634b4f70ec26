"""See Note [Graph chain] and Note [Triton conventions].

One program takes one face through every layer. Layers meet in global memory, which backward needs
anyway, so any width fits; a barrier between them makes one warp's stores visible to the others.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from cdkernels.ops._triton import block_size, load_float, program_id
from cdkernels.ops._triton_philox import draw_uniform

BLOCK = tl.constexpr(32)
SUM_BLOCK, SUM_ROWS = tl.constexpr(16), tl.constexpr(64)


@triton.jit
def _load_tile(matrix, rows, present, columns, WIDTH: tl.constexpr):
    inside = present[:, None] & (columns < WIDTH)[None, :]
    return load_float(matrix + rows[:, None] * WIDTH + columns[None, :], inside)


@triton.jit
def _store_tile(matrix, rows, present, columns, WIDTH: tl.constexpr, values):
    inside = present[:, None] & (columns < WIDTH)[None, :]
    tl.store(matrix + rows[:, None] * WIDTH + columns[None, :], values, mask=inside)


@triton.jit
def _adjacency(source, mask, N: tl.constexpr, PROJECT: tl.constexpr, ROWS: tl.constexpr):
    """A graph repeated along the diagonal of a [ROWS, ROWS] tile."""
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    inside = (i // N == j // N) & (i < ROWS // N * N)
    a = load_float(source + i % N * N + j % N, inside)
    if mask is not None:
        a *= load_float(mask + i % N * N + j % N, inside)
    if PROJECT:
        a = tl.where(a < 0, 0.0, a)
        sums = tl.sum(a, 1)[:, None]
        a = tl.where(sums == 0, tl.where(i == j, 1.0, 0.0), a / tl.where(sums == 0, 1.0, sums))
    return tl.where(inside, a, 0.0)


@triton.jit
def _publish(used, a, N: tl.constexpr):
    nodes = tl.arange(0, a.shape[0])
    _store_tile(used, nodes, (nodes < N) & (program_id() == 0), nodes, N, a)
    return a


@triton.jit
def _mix(a, values, N: tl.constexpr, NODES: tl.constexpr):
    """Graph by graph: the zeros between them would otherwise carry a NaN across."""
    graph = (tl.arange(0, a.shape[0]) // N)[:, None]
    out = tl.zeros(values.shape, tl.float32)
    for own in tl.static_range(NODES // N):
        mixed = tl.dot(a, tl.where(graph == own, values, 0.0), input_precision="ieee")
        out = tl.where(graph == own, mixed, out)
    return out


@triton.jit
def _drop(values, rows, first, seed, rate, scale):
    if seed is not None:
        dropped = draw_uniform(seed, rows, first, BLOCK) < rate
        # The compiler may not tell a literal -0 from 0, so the sign goes in as a bit.
        sign = dropped.to(tl.int32) << 31
        by = tl.where(dropped, 0.0, scale).to(tl.float32).to(tl.int32, bitcast=True) | sign
        values *= by.to(tl.float32, bitcast=True)
    return values


@triton.jit
def _layer(
    x, weight, bias, out, a, rows, present, seed, rate, scale,
    IN: tl.constexpr, OUT: tl.constexpr, N: tl.constexpr, NODES: tl.constexpr, RELU: tl.constexpr,
):  # fmt: skip
    for first in range(0, OUT, BLOCK):
        o = first + tl.arange(0, BLOCK)
        support = (
            tl.zeros((rows.shape[0], BLOCK), tl.float32) + load_float(bias + o, o < OUT)[None, :]
        )
        for start in range(0, IN, BLOCK):
            k = start + tl.arange(0, BLOCK)
            w = tl.trans(_load_tile(weight, o.to(tl.int64), o < OUT, k, IN))
            support = tl.dot(
                _load_tile(x, rows, present, k, IN), w, support, input_precision="ieee"
            )
        z = _mix(a, support, N, NODES)
        y = _drop(z, rows, first, seed, rate, scale)
        _store_tile(out, rows, present, o, OUT, tl.where(z <= 0, 0.0, y) if RELU else y)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["batch"])
def _forward_kernel(
    x, first, second, mask, w1, b1, w2, b2, w3, b3, seed, out, hidden, first_used, second_used,
    batch, rate, scale,
    C0: tl.constexpr, C1: tl.constexpr, C2: tl.constexpr, C3: tl.constexpr,
    N1: tl.constexpr, N2: tl.constexpr, FIRST_LAYERS: tl.constexpr,
    NODES: tl.constexpr, ROWS: tl.constexpr, RELU: tl.constexpr,
):  # fmt: skip
    rows = program_id() * NODES + tl.arange(0, ROWS)
    present = (tl.arange(0, ROWS) < NODES) & (program_id() < batch)
    p = _publish(first_used, _adjacency(first, None, N1, mask is not None, ROWS), N1)
    q = p
    if N2 > 0:
        q = _publish(second_used, _adjacency(second, mask, N2, True, ROWS), N2)
    if FIRST_LAYERS == 0:
        _layer(x, w1, b1, out, q, rows, present, seed, rate, scale, C0, C1, N2, NODES, RELU)
    elif C2 == 0:
        _layer(x, w1, b1, out, p, rows, present, seed, rate, scale, C0, C1, N1, NODES, RELU)
    else:
        _layer(x, w1, b1, hidden, p, rows, present, seed, rate, scale, C0, C1, N1, NODES, RELU)
        if C3 == 0:
            _layer(
                hidden, w2, b2, out, p, rows, present, None, rate, scale, C1, C2, N1, NODES, False
            )
        else:
            h2 = hidden + batch.to(tl.int64) * (NODES * C1)
            _layer(
                hidden, w2, b2, h2, p, rows, present, None, rate, scale, C1, C2, N1, NODES, False
            )
            _layer(h2, w3, b3, out, q, rows, present, None, rate, scale, C2, C3, N2, NODES, False)


@triton.jit
def _upstream(grad, gate, rows, present, first, seed, rate, scale, OUT: tl.constexpr):
    """A block of the gradient before the ReLU and dropout."""
    o = first + tl.arange(0, BLOCK)
    g = _drop(_load_tile(grad, rows, present, o, OUT), rows, first, seed, rate, scale)
    if gate is not None:
        g = tl.where(
            _load_tile(gate, rows, present, o, OUT).to(tl.int32, bitcast=True) == 0, 0.0, g
        )
    return g


@triton.jit
def _layer_backward(
    grad, gate, x, weight, bias, adjacency, grad_x, mixed, shares, rows, present, seed, rate, scale,
    IN: tl.constexpr, OUT: tl.constexpr, N: tl.constexpr, NODES: tl.constexpr,
):  # fmt: skip
    """Writes dX, Aᵀ G to `mixed`, and each row's share of dA to `shares`, [rows, N]."""
    ROWS: tl.constexpr = rows.shape[0]
    transposed = tl.trans(_adjacency(adjacency, None, N, False, ROWS))
    grad_a = tl.zeros((ROWS, ROWS), tl.float32)
    for first in range(0, OUT, BLOCK):
        o = first + tl.arange(0, BLOCK)
        g = _upstream(grad, gate, rows, present, first, seed, rate, scale, OUT)
        grad_a += tl.sum(g * load_float(bias + o, o < OUT)[None, :], 1)[:, None]
        _store_tile(mixed, rows, present, o, OUT, _mix(transposed, g, N, NODES))
    for start in range(0, IN, BLOCK):
        k = start + tl.arange(0, BLOCK)
        t = tl.zeros((ROWS, BLOCK), tl.float32)
        for first in range(0, OUT, BLOCK):
            o = first + tl.arange(0, BLOCK)
            g = _upstream(grad, gate, rows, present, first, seed, rate, scale, OUT)
            t = tl.dot(
                g, _load_tile(weight, o.to(tl.int64), o < OUT, k, IN), t, input_precision="ieee"
            )
        inputs = tl.trans(_load_tile(x, rows, present, k, IN))
        grad_a = tl.dot(t, inputs, grad_a, input_precision="ieee")
        _store_tile(grad_x, rows, present, k, IN, _mix(transposed, t, N, NODES))
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    tl.store(shares + rows[:, None] * N + j % N, grad_a, mask=present[:, None] & (i // N == j // N))
    tl.debug_barrier()


@triton.jit(do_not_specialize=["batch"])
def _backward_kernel(
    grad_out, x, first, second, w1, b1, w2, b2, w3, b3, seed, gate, hidden,
    grad_x, grad_hidden, mixed, shares, batch, rate, scale,
    C0: tl.constexpr, C1: tl.constexpr, C2: tl.constexpr, C3: tl.constexpr,
    N1: tl.constexpr, N2: tl.constexpr, NODES: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """`first` is the graph of the first two layers. Each buffer holds its layers one after another."""
    rows, count = program_id() * NODES + tl.arange(0, ROWS), batch.to(tl.int64) * NODES
    present = tl.arange(0, ROWS) < NODES
    grad = grad_out
    if C3 > 0:
        _layer_backward(
            grad, None, hidden + count * C1, w3, b3, second, grad_hidden + count * C1,
            mixed + count * (C1 + C2), shares + count * (2 * N1), rows, present, None, rate, scale,
            C2, C3, N2, NODES,
        )  # fmt: skip
        grad = grad_hidden + count * C1
    if C2 > 0:
        _layer_backward(
            grad, None, hidden, w2, b2, first, grad_hidden, mixed + count * C1, shares + count * N1,
            rows, present, None, rate, scale, C1, C2, N1, NODES,
        )  # fmt: skip
        grad = grad_hidden
    _layer_backward(
        grad, gate, x, w1, b1, first, grad_x, mixed, shares, rows, present, seed, rate, scale,
        C0, C1, N1, NODES,
    )  # fmt: skip


@triton.jit
def _sum_tile(tile, left, right, out, count, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """Takes tile number `tile` of leftᵀ [right, 1], if it exists. Returns the number less its tiles.

    The product goes to `out`, and after it the last column: the sums of the columns of `left`.
    """
    ACROSS: tl.constexpr = WIDTH // SUM_BLOCK + 1
    TILES: tl.constexpr = (HEIGHT + SUM_BLOCK - 1) // SUM_BLOCK * ACROSS
    if (tile >= 0) & (tile < TILES):
        i = tile // ACROSS * SUM_BLOCK + tl.arange(0, SUM_BLOCK)
        j = tile % ACROSS * SUM_BLOCK + tl.arange(0, SUM_BLOCK)
        total = tl.zeros((SUM_BLOCK, SUM_BLOCK), tl.float32)
        start = count * 0
        while start < count:
            rows = start + tl.arange(0, SUM_ROWS)
            a = tl.trans(_load_tile(left, rows, rows < count, i, HEIGHT))
            b = tl.where(j[None, :] == WIDTH, 1.0, _load_tile(right, rows, rows < count, j, WIDTH))
            total += tl.dot(a, b, input_precision="ieee")
            start += SUM_ROWS
        i, j = i[:, None], j[None, :]
        at = tl.where(j == WIDTH, HEIGHT * WIDTH + i, i * WIDTH + j)
        tl.store(out + at, total, mask=(i < HEIGHT) & (j <= WIDTH))
    return tile - TILES


@triton.jit(do_not_specialize=["batch"])
def _sums_kernel(
    x, hidden, mixed, shares, grads, batch,
    C0: tl.constexpr, C1: tl.constexpr, C2: tl.constexpr, C3: tl.constexpr,
    N1: tl.constexpr, N2: tl.constexpr, FIRST_LAYERS: tl.constexpr, NODES: tl.constexpr,
):  # fmt: skip
    """Every parameter's gradient. One program owns each element, so the order of its sum is fixed."""
    count = batch.to(tl.int64) * NODES
    tile = _sum_tile(program_id(), mixed, x, grads, count, C1, C0)
    grads += C1 * (C0 + 1)
    if C2 > 0:
        tile = _sum_tile(tile, mixed + count * C1, hidden, grads, count, C2, C1)
        grads += C2 * (C1 + 1)
    if C3 > 0:
        tile = _sum_tile(tile, mixed + count * (C1 + C2), hidden + count * C1, grads, count, C3, C2)
        grads += C3 * (C2 + 1)
    tile = _sum_tile(tile, shares, shares, grads, count // N1 * FIRST_LAYERS, N1 * N1, 0)
    if N2 > 0:
        shares += count * (N1 * FIRST_LAYERS)
        USES: tl.constexpr = 1 if C3 > 0 or FIRST_LAYERS == 0 else 0
        _sum_tile(tile, shares, shares, grads + N1 * N1, count // N2 * USES, N2 * N2, 0)


def _unpack(x: Tensor, parameters: Sequence[Tensor]) -> tuple[list[Tensor | None], list[int]]:
    """Three layers' parameters and four widths, with None and 0 for the absent ones."""
    widths = [x.shape[2], *(len(bias) for bias in parameters[1::2]), 0, 0]
    return [*parameters, *[None] * (6 - len(parameters))], widths[:4]


def _kept_scale(dropout: float) -> float:
    return 1 / (1 - dropout) if dropout < 1 else 0.0


def graph_forward(
    x: Tensor, first: Tensor, second: Tensor, mask: Tensor | None, parameters: Sequence[Tensor],
    first_layers: int, relu: bool, dropout: float, seed: Tensor | None,
    out: Tensor, hidden: Tensor, first_used: Tensor, second_used: Tensor,
) -> None:  # fmt: skip
    (batch, nodes, _), (layers, widths) = x.shape, _unpack(x, parameters)
    _forward_kernel[(max(batch, 1),)](
        x, first, second, mask, *layers, seed if dropout else None,
        out, hidden, first_used, second_used, batch, dropout, _kept_scale(dropout),
        *widths, len(first), len(second), first_layers, nodes, block_size(nodes, 32, 16), relu,
    )  # fmt: skip


def graph_backward(
    grad_out: Tensor, x: Tensor, first: Tensor, second: Tensor, parameters: Sequence[Tensor],
    first_layers: int, relu: bool, dropout: float, seed: Tensor | None,
    out: Tensor | None, hidden: Tensor, grad_x: Tensor, grads: Tensor,
) -> None:  # fmt: skip
    (batch, nodes, _), (layers, widths) = x.shape, _unpack(x, parameters)
    mixed = grads.new_empty(batch * nodes * sum(widths[1:]))
    shares = grads.new_empty(batch * nodes * (first_layers * len(first) + len(second)))
    gate = (hidden if out is None else out) if relu else None
    leading = first if first_layers else second
    _backward_kernel[(batch,)](
        grad_out, x, leading, second, *layers, seed if dropout else None, gate, hidden,
        grad_x, grads.new_empty(hidden.shape), mixed, shares, batch, dropout, _kept_scale(dropout),
        *widths, len(leading), len(second), nodes, block_size(nodes, 32, 16),
        num_warps=8, maxnreg=255,  # left to itself, ptxas stops at 128 registers and spills
    )  # fmt: skip
    sums = [*zip(widths[1:], widths, strict=False), (first.numel(), 0), (second.numel(), 0)]
    side = SUM_BLOCK.value
    tiles = sum(triton.cdiv(height, side) * (width // side + 1) for height, width in sums)
    graphs = len(first), len(second), first_layers, nodes
    _sums_kernel[(tiles,)](x, hidden, mixed, shares, grads, batch, *widths, *graphs)
