"""See Note [Graph chain] and Note [Triton conventions].

Each layer is one launch, in which a program takes 32 columns of one face. A batch of 64 then gives
AGRA's layers 128 to 256 programs, where one program per face would leave half of an H100 idle.
Layers meet in global memory, which backward needs anyway. Each buffer holds its layers one after
another, and an `..._AT` constant counts the columns that come before a layer's own.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cdkernels.ops._triton import (
    block_size,
    ceil_div,
    in_fours,
    load_float,
    program_id,
    times_transposed,
)
from cdkernels.ops._triton.launch import Launch, planned
from cdkernels.ops._triton.philox import draw_uniform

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
    _store_tile(used, nodes, nodes < N, nodes, N, a)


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


@triton.jit(do_not_specialize=["batch"])
def _layer_kernel(
    x, weight, bias, adjacency, mask, seed, out, used, other, other_mask, other_used,
    batch, rate, scale, IN: tl.constexpr, OUT: tl.constexpr, X_AT: tl.constexpr, OUT_AT: tl.constexpr,
    N: tl.constexpr, OTHER_N: tl.constexpr, NODES: tl.constexpr, ROWS: tl.constexpr,
    PROJECT: tl.constexpr, RELU: tl.constexpr,
):  # fmt: skip
    """The first layer also writes both graphs as used: its own, and the `other`."""
    face, first = program_id() // tl.cdiv(OUT, BLOCK), program_id() % tl.cdiv(OUT, BLOCK) * BLOCK
    rows, count = face * NODES + tl.arange(0, ROWS), batch.to(tl.int64) * NODES
    present = (tl.arange(0, ROWS) < NODES) & (face < batch)
    a = _adjacency(adjacency, mask, N, PROJECT, ROWS)
    if program_id() == 0:
        if used is not None:
            _publish(used, a, N)
        if OTHER_N > 0:
            _publish(other_used, _adjacency(other, other_mask, OTHER_N, PROJECT, ROWS), OTHER_N)

    o = first + tl.arange(0, BLOCK)
    support = tl.zeros((ROWS, BLOCK), tl.float32) + load_float(bias + o, o < OUT)[None, :]
    for start in range(0, IN, BLOCK):
        k = start + tl.arange(0, BLOCK)
        inputs = _load_tile(x + count * X_AT, rows, present, k, IN)
        support = times_transposed(inputs, _load_tile(weight, o, o < OUT, k, IN), support)
    z = _mix(a, support, N, NODES)
    y = _drop(z, rows, first, seed, rate, scale)
    y = tl.where(z <= 0, 0.0, y) if RELU else y
    _store_tile(out + count * OUT_AT, rows, present, o, OUT, y)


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


@triton.jit(do_not_specialize=["batch"])
def _layer_backward_kernel(
    grad, gate, x, weight, bias, adjacency, seed, grad_x, mixed, shares, batch, rate, scale,
    IN: tl.constexpr, OUT: tl.constexpr, X_AT: tl.constexpr, OUT_AT: tl.constexpr,
    MIXED_AT: tl.constexpr, SHARES_AT: tl.constexpr,
    N: tl.constexpr, NODES: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Writes some columns of dX, some of Aᵀ G to `mixed`, and their share of dA to `shares`."""
    BLOCKS: tl.constexpr = (IN + BLOCK - 1) // BLOCK
    face, block = program_id() // BLOCKS, program_id() % BLOCKS
    rows, count = face * NODES + tl.arange(0, ROWS), batch.to(tl.int64) * NODES
    present, k = tl.arange(0, ROWS) < NODES, block * BLOCK + tl.arange(0, BLOCK)
    transposed = tl.trans(_adjacency(adjacency, None, N, False, ROWS))
    through_bias, t = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, OUT, BLOCK):
        o = first + tl.arange(0, BLOCK)
        g = _upstream(grad + count * OUT_AT, gate, rows, present, first, seed, rate, scale, OUT)
        t = tl.dot(g, _load_tile(weight, o.to(tl.int64), o < OUT, k, IN), t, input_precision="ieee")
        if first // BLOCK % BLOCKS == block:  # a face's programs take turns at the output's columns
            through_bias += tl.sum(g * load_float(bias + o, o < OUT)[None, :], 1)
            _store_tile(
                mixed + count * MIXED_AT, rows, present, o, OUT, _mix(transposed, g, N, NODES)
            )
    inputs = _load_tile(x + count * X_AT, rows, present, k, IN)
    # An infinite G must not meet the zeros beyond the last column.
    grad_a = tl.zeros((ROWS, ROWS), tl.float32) + through_bias[:, None]
    grad_a = times_transposed(tl.where(k[None, :] < IN, t, 0.0), inputs, grad_a)
    _store_tile(grad_x + count * X_AT, rows, present, k, IN, _mix(transposed, t, N, NODES))
    grad_a += 0 * grad_a  # NaN if infinite
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    at = count * (SHARES_AT + block * N) + rows[:, None] * N + j % N
    tl.store(shares + at, grad_a, mask=present[:, None] & (i // N == j // N))


@triton.jit
def _sum_tile(tile, left, right, out, count, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """Takes tile number `tile` of leftᵀ [right, 1], if it exists. Returns the number less its tiles.

    The product goes to `out`, and after it the last column: the sums of the columns of `left`. With
    `count` None the sum is empty; Triton 3.6 cannot compile a loop that it knows will never run.
    """
    ACROSS: tl.constexpr = WIDTH // SUM_BLOCK + 1
    TILES: tl.constexpr = (HEIGHT + SUM_BLOCK - 1) // SUM_BLOCK * ACROSS
    if (tile >= 0) & (tile < TILES):
        i = in_fours(tile // ACROSS * SUM_BLOCK, SUM_BLOCK)
        j = in_fours(tile % ACROSS * SUM_BLOCK, SUM_BLOCK)
        total = tl.zeros((SUM_BLOCK, SUM_BLOCK), tl.float32)
        if count is not None:
            start = count * 0
            while start < count:
                rows = start + tl.arange(0, SUM_ROWS)
                a = tl.trans(_load_tile(left, rows, rows < count, i, HEIGHT))
                b = _load_tile(right, rows, rows < count, j, WIDTH)
                total += tl.dot(a, tl.where(j[None, :] == WIDTH, 1.0, b), input_precision="ieee")
                start += SUM_ROWS
        i, j = i[:, None], j[None, :]
        at = tl.where(j == WIDTH, HEIGHT * WIDTH + i, i * WIDTH + j)
        tl.store(out + at, total, mask=(i < HEIGHT) & (j <= WIDTH))
    return tile - TILES


@triton.jit
def _sum_shares(tile, shares, out, count, N: tl.constexpr, BLOCKS: tl.constexpr):
    if BLOCKS == 0:
        tile = _sum_tile(tile, shares, shares, out, None, N * N, 0)
    else:
        tile = _sum_tile(tile, shares, shares, out, count // N * BLOCKS, N * N, 0)
    return tile


@triton.jit(do_not_specialize=["batch"])
def _sums_kernel(
    x, hidden, mixed, shares, grads, batch,
    C0: tl.constexpr, C1: tl.constexpr, C2: tl.constexpr, C3: tl.constexpr,
    N1: tl.constexpr, N2: tl.constexpr, BLOCKS_1: tl.constexpr, BLOCKS_2: tl.constexpr,
    NODES: tl.constexpr,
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
    tile = _sum_shares(tile, shares, grads, count, N1, BLOCKS_1)
    if N2 > 0:
        _sum_shares(tile, shares + count * (N1 * BLOCKS_1), grads + N1 * N1, count, N2, BLOCKS_2)


def _layer_numbers(
    shape: torch.Size, outputs: tuple[int, ...], sizes: tuple[int, int],
    first_layers: int, dropout: float,
) -> list[dict[str, Any]]:  # fmt: skip
    """What both directions tell each layer's kernel."""
    batch, nodes, width = shape
    widths, last = (width, *outputs), len(outputs) - 1
    return [
        {
            "batch": batch,
            "rate": float(dropout),
            "scale": 1 / (1 - dropout) if dropout < 1 else 0.0,
            "IN": widths[layer],
            "OUT": outputs[layer],
            "X_AT": sum(outputs[: max(layer - 1, 0)]),
            "OUT_AT": sum(outputs[:layer]) if layer < last else 0,
            "N": sizes[layer >= first_layers],
            "NODES": nodes,
            "ROWS": block_size(nodes, 32, 16),
            "num_warps": 8 if nodes > 16 else 4,
        }
        for layer in range(len(outputs))
    ]


@planned
def _plan_forward(
    shape: torch.Size, outputs: tuple[int, ...], sizes: tuple[int, int],
    first_layers: int, dropout: float, relu: bool, project: bool,
) -> list[Launch]:  # fmt: skip
    launches = []
    for layer, numbers in enumerate(_layer_numbers(shape, outputs, sizes, first_layers, dropout)):
        leads = layer == 0  # and so writes the graphs, even for an empty batch
        launches.append(
            Launch(
                _layer_kernel, max(shape[0] * ceil_div(numbers["OUT"], BLOCK.value), int(leads)),
                **numbers, OTHER_N=sizes[first_layers > 0] * leads,
                PROJECT=project and leads, RELU=relu and leads,
            )
        )  # fmt: skip
    return launches


def _widths(parameters: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple([bias.shape[0] for bias in parameters[1::2]])


def graph_forward(
    x: Tensor, first: Tensor, second: Tensor, mask: Tensor | None, parameters: Sequence[Tensor],
    first_layers: int, relu: bool, dropout: float, seed: Tensor | None,
    out: Tensor, hidden: Tensor, first_used: Tensor, second_used: Tensor,
) -> None:  # fmt: skip
    sizes = first.shape[0], second.shape[0]
    leading, *later = _plan_forward(
        x.shape, _widths(parameters), sizes, first_layers, dropout, relu, mask is not None
    )
    graphs = (first, None, first_used), (second, mask, second_used)
    (own, own_mask, used), (other, other_mask, other_used) = graphs[:: 1 if first_layers else -1]
    leading(
        x=x, weight=parameters[0], bias=parameters[1], adjacency=own, mask=own_mask,
        seed=seed if dropout else None, out=hidden if later else out,
        used=used, other=other, other_mask=other_mask, other_used=other_used,
    )  # fmt: skip
    for layer, launch in enumerate(later, start=1):
        launch(
            x=hidden, weight=parameters[2 * layer], bias=parameters[2 * layer + 1],
            adjacency=first_used if layer < first_layers else second_used, mask=None, seed=None,
            out=hidden if layer < len(later) else out,
            used=None, other=None, other_mask=None, other_used=None,
        )  # fmt: skip


@planned
def _plan_backward(
    shape: torch.Size, outputs: tuple[int, ...], sizes: tuple[int, int],
    first_layers: int, dropout: float,
) -> tuple[int, int, list[Launch], Launch]:  # fmt: skip
    """The sizes of `mixed` and `shares`, each layer's launch, and that of the sums."""
    batch, nodes, width = shape
    launches, share_columns, graph_blocks = [], 0, [0, 0]
    for layer, numbers in enumerate(_layer_numbers(shape, outputs, sizes, first_layers, dropout)):
        blocks = ceil_div(numbers["IN"], BLOCK.value)
        places = {"MIXED_AT": sum(outputs[:layer]), "SHARES_AT": share_columns}
        launches.append(Launch(_layer_backward_kernel, batch * blocks, **numbers, **places))
        share_columns += blocks * numbers["N"]
        graph_blocks[layer >= first_layers] += blocks

    widths, side = (width, *outputs, 0, 0), SUM_BLOCK.value
    products = [*zip(outputs, widths, strict=False), *((size * size, 0) for size in sizes)]
    sums = Launch(
        _sums_kernel, sum(ceil_div(rows, side) * (columns // side + 1) for rows, columns in products),
        batch=batch, C0=widths[0], C1=widths[1], C2=widths[2], C3=widths[3], N1=sizes[0], N2=sizes[1],
        BLOCKS_1=graph_blocks[0], BLOCKS_2=graph_blocks[1], NODES=nodes,
    )  # fmt: skip
    return batch * nodes * sum(outputs), batch * nodes * share_columns, launches, sums


def graph_backward(
    grad_out: Tensor, x: Tensor, first: Tensor, second: Tensor, parameters: Sequence[Tensor],
    first_layers: int, relu: bool, dropout: float, seed: Tensor | None,
    out: Tensor | None, hidden: Tensor, grad_x: Tensor, grads: Tensor,
) -> None:  # fmt: skip
    mixed_size, shares_size, launches, sums = _plan_backward(
        x.shape, _widths(parameters), (first.shape[0], second.shape[0]), first_layers, dropout
    )
    mixed, shares = grads.new_empty(mixed_size), grads.new_empty(shares_size)
    grad, grad_hidden = grad_out, torch.empty_like(hidden)
    for layer in range(len(launches) - 1, 0, -1):
        launches[layer](
            grad=grad, gate=None, x=hidden, weight=parameters[2 * layer],
            bias=parameters[2 * layer + 1], adjacency=first if layer < first_layers else second,
            seed=None, grad_x=grad_hidden, mixed=mixed, shares=shares,
        )  # fmt: skip
        grad = grad_hidden
    launches[0](
        grad=grad, gate=(hidden if out is None else out) if relu else None, x=x,
        weight=parameters[0], bias=parameters[1], adjacency=first if first_layers else second,
        seed=seed if dropout else None, grad_x=grad_x, mixed=mixed, shares=shares,
    )  # fmt: skip
    sums(x=x, hidden=hidden, mixed=mixed, shares=shares, grads=grads)
