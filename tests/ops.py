"""The table of operations that every test of a transformation runs through."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import linalg

import numr_jax as nx
from tests.data import draw

ON_GPU = jax.default_backend() == "gpu"
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


@dataclass(frozen=True)
class Op:
    name: str
    target: str  # the FFI target that must run
    ours: Callable
    stock: Callable
    make_inputs: Callable  # from a seed to NumPy arrays
    differentiable: bool = True  # with respect to its floating-point inputs

    def inputs(self, seed=0):
        return [jnp.asarray(x) for x in self.make_inputs(seed)]

    def batch(self, size):
        """Inputs with a new leading axis."""
        return [jnp.stack(xs) for xs in zip(*map(self.inputs, range(size)), strict=True)]


def floats(*shape):
    return lambda seed: [draw(shape, "float32", seed=seed)]


def like(ours, stock, target, make_inputs, differentiable=True, **options):
    """A function that JAX has too, with the same options."""
    name = " ".join([ours.__name__, *(f"{key}={value}" for key, value in options.items())])
    ours, stock = partial(ours, **options), partial(stock, **options)
    return Op(name, target, ours, stock, make_inputs, differentiable)


def stock_sort_with_indices(a, **options):
    return jnp.sort(a, **options), jnp.argsort(a, **options)


def stock_top_k(a, k, axis=-1, mode="largest"):
    sign = 1 if mode == "largest" else -1
    values, indices = jax.lax.top_k(sign * a, k, axis=axis)
    return sign * values, indices


def arrays(*makers):
    return lambda seed: [make(np.random.default_rng([seed, i])) for i, make in enumerate(makers)]


def normal(*shape):
    return lambda rng: rng.standard_normal(shape, np.float32)


def ascending(*shape):
    return lambda rng: np.sort(normal(*shape)(rng))


def coarse(*shape):
    """Floats with zeros and repeats."""
    return lambda rng: np.rint(normal(*shape)(rng)) + 0


def integers(low, high, *shape):
    return lambda rng: rng.integers(low, high, shape, np.int32)


def with_sorter(searchsorted):
    """The table is constant in parts, and its sorter shuffles only within them."""
    return lambda a, v, shifts: searchsorted(
        jnp.broadcast_to(a[:, None], (3, 3)).ravel(), v, sorter=np.arange(9) // 3 * 3 + shifts
    )


def stock_searchsorted_by_row(a, v, side):
    return jax.vmap(partial(jnp.searchsorted, side=side))(a, v)


def stock_count_unique(ar):
    return jnp.count_nonzero(jnp.unique(ar, return_counts=True, size=ar.size)[1])


def stock_conv(
    x, w, bias=None, *, stride=1, padding="valid", dilation=1, groups=None, channels_last=False
):
    """For one batch axis. The groups follow from the shapes."""
    rank = w.ndim - 2
    space = "HW"[:rank]
    numbers = (f"N{space}C", f"{space}IO", f"N{space}C") if channels_last else None
    groups = x.shape[-1] // w.shape[-2] if channels_last else x.shape[1] // w.shape[1]
    y = jax.lax.conv_general_dilated(
        x, w, [stride] * rank, padding, None, [dilation] * rank, numbers, groups
    )
    return y if bias is None else y + (bias if channels_last else bias.reshape(-1, *[1] * rank))


def small(*shape):
    """Weights that keep the outputs of order one."""
    return lambda rng: normal(*shape)(rng) / 4


def dominant(n):
    """A well-conditioned matrix that still needs pivoting."""
    return lambda rng: rng.permutation(normal(n, n)(rng) / 4 + 1.5 * np.eye(n, dtype="f4"))


def positive(n):
    return lambda rng: normal(n, n)(rng) / 4 + 2 * np.eye(n, dtype="f4")


def stock_permute(b, pivots):
    return b[jax.lax.linalg.lu_pivots_to_permutation(pivots, len(b))]


def stock_det_from_lu(lu, pivots):
    return jnp.diagonal(lu).prod() * (-1) ** (pivots != jnp.arange(len(lu))).sum()


def solver(name, ours, stock, *makers):
    return Op(name, f"numr_{name.split()[0]}", ours, stock, arrays(*makers))


TRANSPOSED = {"window_strides": (1, 2), "padding": ((2, 1), (0, 1)), "lhs_dilation": (2, 3)}
ALL_RESULTS = {"return_index": True, "return_inverse": True, "return_counts": True}

NATIVE_OPS = [
    like(nx.sort, jnp.sort, "numr_sort", floats(3, 21)),
    like(nx.sort, jnp.sort, "numr_sort", floats(5, 3, 2), axis=0, descending=True),
    like(nx.sort, jnp.sort, "numr_sort", floats(4, 5), axis=None),
    like(nx.argsort, jnp.argsort, "numr_sort", floats(3, 9, 2), False, axis=1, descending=True),
    like(nx.sort_with_indices, stock_sort_with_indices, "numr_sort", floats(150)),
    like(nx.top_k, stock_top_k, "numr_top_k", floats(2, 500), k=4),
    like(nx.top_k, stock_top_k, "numr_top_k", floats(9, 3), k=2, axis=0, mode="smallest"),
    like(
        nx.searchsorted,
        jnp.searchsorted,
        "numr_searchsorted",
        arrays(ascending(40), normal(3, 5)),
        False,
    ),
    like(
        nx.searchsorted,
        stock_searchsorted_by_row,
        "numr_searchsorted",
        arrays(ascending(2, 9), normal(2, 5)),
        False,
        side="right",
    ),
    Op(
        "searchsorted with a sorter",
        "numr_searchsorted",
        with_sorter(nx.searchsorted),
        with_sorter(jnp.searchsorted),
        arrays(ascending(3), normal(5), integers(0, 3, 9)),
        False,
    ),
    like(nx.unique, jnp.unique, "numr_unique", arrays(coarse(4, 6)), size=8, **ALL_RESULTS),
    like(nx.unique, jnp.unique, "numr_unique", arrays(normal(9)), size=11, fill_value=7),
    like(nx.count_unique, stock_count_unique, "numr_unique", arrays(coarse(3, 5)), False),
    like(nx.count_nonzero, jnp.count_nonzero, "numr_count_nonzero", arrays(coarse(3, 5)), False),
    like(
        nx.count_nonzero,
        jnp.count_nonzero,
        "numr_count_nonzero",
        arrays(coarse(7, 3, 2)),
        False,
        axis=(0, 2),
        keepdims=True,
    ),
    like(
        nx.nonzero,
        jnp.nonzero,
        "numr_nonzero",
        arrays(coarse(3, 5)),
        False,
        size=12,
        fill_value=(-1, -2),
    ),
    like(nx.flatnonzero, jnp.flatnonzero, "numr_nonzero", arrays(coarse(3, 5)), False, size=4),
    like(nx.argwhere, jnp.argwhere, "numr_nonzero", arrays(coarse(2, 3, 2)), False, size=9),
    like(
        nx.unravel_index,
        jnp.unravel_index,
        "numr_unravel_index",
        arrays(integers(-30, 30, 2, 5), integers(1, 5, 3)),
        False,
    ),
    like(nx.bincount, jnp.bincount, "numr_bincount", arrays(integers(-2, 9, 30)), False, length=6),
    like(
        nx.bincount,
        jnp.bincount,
        "numr_bincount",
        arrays(integers(-2, 9, 30), normal(30)),
        length=7,
    ),
    like(nx.where, jnp.where, "numr_where", arrays(coarse(3, 1), normal(5), normal(3, 5))),
    like(nx.where, jnp.where, "numr_where", arrays(integers(0, 2, 6), normal(2, 6), normal())),
    like(
        nx.conv1d,
        stock_conv,
        "numr_conv",
        arrays(normal(2, 4, 11), small(6, 2, 3)),
        padding=((2, 0),),
        dilation=2,
        groups=2,
    ),
    like(
        nx.conv2d,
        stock_conv,
        "numr_conv",
        arrays(normal(2, 3, 5, 6), small(4, 3, 3, 2), normal(4)),
        stride=2,
        padding="same",
    ),
    like(
        nx.depthwise_conv2d,
        stock_conv,
        "numr_conv",
        arrays(normal(1, 4, 5, 3), small(2, 3, 1, 6)),
        channels_last=True,
    ),
    like(
        nx.conv_general_dilated,
        jax.lax.conv_general_dilated,
        "numr_conv",
        arrays(normal(2, 3, 3, 2), small(2, 2, 3, 4)),
        dimension_numbers=("NCHW", "HWIO", "NHWC"),
        **TRANSPOSED,
    ),
    like(
        nx.solve_triangular,
        linalg.solve_triangular,
        "numr_solve_triangular",
        arrays(positive(5), normal(5, 2)),
        trans="T",
    ),
    like(
        nx.forward_sub,
        partial(linalg.solve_triangular, lower=True),
        "numr_solve_triangular",
        arrays(positive(3), normal(3)),
        unit_diagonal=True,
    ),
    like(
        nx.backward_sub,
        linalg.solve_triangular,
        "numr_solve_triangular",
        arrays(positive(6), normal(6)),
    ),
    like(
        nx.lu_factor,
        linalg.lu_factor,
        "numr_lu_factor",
        arrays(lambda rng: dominant(5)(rng)[:, :3]),
    ),
    solver(
        "lu_solve",
        lambda lu, p, b: nx.lu_solve((lu, p), b, 1),
        lambda lu, p, b: linalg.lu_solve((lu, p), b, 1),
        positive(4),
        integers(0, 4, 4),
        normal(4),
    ),
    solver("permute_rows", nx.apply_lu_permutation, stock_permute, normal(5, 2), integers(0, 5, 5)),
    solver("det from LU", nx.det_from_lu, stock_det_from_lu, small(3, 3), integers(0, 3, 3)),
    solver("solve", nx.solve, jnp.linalg.solve, dominant(5), normal(5, 2)),
    solver("inv", nx.inv, jnp.linalg.inv, dominant(4)),
    solver("det", nx.det, jnp.linalg.det, lambda rng: dominant(4)(rng) * 0.7),
    solver(
        "det and sign",
        lambda a: tuple(nx.slogdet(a)),
        lambda a: tuple(jnp.linalg.slogdet(a)),
        dominant(6),
    ),
    like(nx.cholesky, jnp.linalg.cholesky, "numr_cholesky", arrays(positive(5)), upper=True),
]


def on_webgpu(op):
    ours = partial(getattr(nx.webgpu, op.ours.func.__name__), **op.ours.keywords)
    return replace(op, name=f"webgpu {op.name}", target="numr_webgpu_conv", ours=ours)


# Between them these two have a bias, both layouts, strides and input dilation.
OPS = NATIVE_OPS + [on_webgpu(op) for op in NATIVE_OPS if op.name.startswith(("conv2d", "conv_"))]


def marks_for(name):
    return [pytest.mark.webgpu] if name.startswith("webgpu") else []


def for_ops(ops):
    cases = [pytest.param(op, id=op.name, marks=marks_for(op.name)) for op in ops]
    return pytest.mark.parametrize("op", cases)


def for_back_ends(*names):
    """Runs a test with each of these back ends' convolutions behind the names in `nx`."""
    cases = [pytest.param(name, marks=marks_for(name)) for name in names]
    return pytest.mark.parametrize("back_end", cases, indirect=True)


every_op = for_ops(OPS)
both_back_ends = for_back_ends("native", "webgpu")
native_ops = for_ops(NATIVE_OPS)
differentiable_ops = for_ops([op for op in OPS if op.differentiable])


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def loss_of(function):
    """A scalar function that weighs each floating-point result differently, and is not linear."""

    def loss(*inputs):
        results = filter(is_float, jax.tree.leaves(function(*inputs)))
        return sum(
            jnp.sum(jnp.sin(y) * np.cos(np.arange(y.size)).reshape(y.shape)) for y in results
        )

    return loss


def gradient_of(function, inputs):
    return jax.grad(loss_of(function), [i for i, x in enumerate(inputs) if is_float(x)])


def assert_same(actual, expected, tolerance=1e-5):
    """The same structure, shapes and dtypes. Floats may differ by rounding."""

    def check(a, b):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if is_float(a):
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(a, b)

    jax.tree.map(check, actual, expected)


def compiled_text(function, *inputs):
    return jax.jit(function).lower(*inputs).compile().as_text()


def target_calls(target, text):
    if "webgpu" in target:  # a callback, which only its scope names
        return len(re.findall(rf'_callback".*op_name="[^"]*\b{target}\b', text))
    return text.count(f'custom_call_target="{target}"')


def kernel_calls(op, text):
    return target_calls(op.target, text)
