"""The searching functions' interface: arguments, edge cases, errors and departures from JAX."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numr_jax as nx
from tests.data import draw
from tests.ops import assert_same, compiled_text

A = np.array
MATRIX = A([[0, 2, 2], [5, 0, 2]], np.int32)

CALLS = {
    "a scalar query": lambda m: m.searchsorted(A([1, 2, 2]), 2, "right"),
    "promoted queries": lambda m: m.searchsorted(A([1, 2, 3], np.int8), A([[1.5], [300]])),
    "a method": lambda m: m.searchsorted(A([1, 2]), A([2]), method="sort"),
    "no queries": lambda m: m.searchsorted(A([1, 2]), np.zeros((0, 3), int)),
    "a short sorter": lambda m: m.searchsorted(A([3, 1, 2]), A([1, 2, 3]), sorter=A([1, 2])),
    "a wild sorter": lambda m: m.searchsorted(A([0, 1, 2]), A([1, 2]), sorter=A([-3, -2, 9])),
    "complex entries": lambda m: m.searchsorted(A([1j, 2j, 1]), A([1.5j, 3])),
    "unique": lambda m: m.unique(MATRIX, True, True, True),
    "unique of a scalar": lambda m: m.unique(np.float32(3), True, True, True),
    "unique, padded": lambda m: m.unique(MATRIX, True, True, True, size=5),
    "unique, cut short": lambda m: m.unique(MATRIX, True, True, True, size=2),
    "unique of size 0": lambda m: m.unique(MATRIX, True, True, True, size=0),
    "an array of fills": lambda m: m.unique(MATRIX, size=4, fill_value=A([6, 7, 8, 9.5])),
    "unique of nothing": lambda m: m.unique(np.zeros(0), True, True, True),
    "unique columns": lambda m: m.unique(MATRIX, return_counts=True, axis=1),
    "unique on the only axis": lambda m: m.unique(MATRIX[0], return_inverse=True, axis=-1),
    "distinct NaNs": lambda m: m.unique(A([np.nan, 1, np.nan]), True, True, True, equal_nan=False),
    "unique complex": lambda m: m.unique(MATRIX * 1j, True, True, True),
    "count, by axes": lambda m: [
        m.count_nonzero(MATRIX, axis) for axis in (None, 0, -1, (1, 0), ())
    ],
    "count of a scalar": lambda m: m.count_nonzero(2.5),
    "count of nothing": lambda m: [
        m.count_nonzero(np.zeros((2, 0)), axis) for axis in (None, 0, 1)
    ],
    "count complex": lambda m: m.count_nonzero(MATRIX * 1j, 0, keepdims=True),
    "nonzero": lambda m: (m.nonzero(MATRIX), m.flatnonzero(MATRIX), m.argwhere(MATRIX)),
    "nonzero of nothing": lambda m: (m.nonzero(np.zeros((0, 2))), m.argwhere(np.zeros((2, 0)))),
    "nonzero of size 0": lambda m: m.nonzero(MATRIX, size=0),
    "nonzero complex": lambda m: m.nonzero(MATRIX * 1j, size=5, fill_value=9),
    "scalars": lambda m: (m.argwhere(1), m.argwhere(0), m.argwhere(1, size=3), m.flatnonzero(4)),
    "one-argument where": lambda m: (m.where(MATRIX), m.where(MATRIX, size=5, fill_value=7)),
    "unravel a scalar": lambda m: m.unravel_index(5, (2, 3)),
    "unravel to one axis": lambda m: m.unravel_index(A([5, -1]), 4),
    "unravel to no axes": lambda m: m.unravel_index(A([5]), ()),
    "an array as a shape": lambda m: m.unravel_index(A([5], np.uint8), A([2, 3])),
    "NumPy extents": lambda m: [m.unravel_index(5, (np.int32(n), 3)) for n in (2, 0)],
    "many axes": lambda m: (m.unravel_index(1, (1,) * 63 + (2,)), m.nonzero(np.ones((1,) * 62))),
    "unique, weak": lambda m: m.unique(jnp.full(3, 2.0)),
    "unravel floats": lambda m: m.unravel_index(A([5.5]), (2, 3)),
    "an empty shape": lambda m: m.unravel_index(A([5, -1]), (2, 0)),
    "bincount": lambda m: [m.bincount(A([3, -2, 3]), minlength=n) for n in (-1, 0, 7)],
    "length over minlength": lambda m: m.bincount(A([1, 4]), minlength=5, length=3),
    "bincount of bools": lambda m: m.bincount(A([True, False, True])),
    "bincount of nothing": lambda m: [m.bincount(np.zeros(0, int), minlength=n) for n in (0, 2)],
    "no bins": lambda m: m.bincount(A([1]), length=0),
    "complex weights": lambda m: m.bincount(A([1, 1]), A([1j, 2])),
    "where, scalars": lambda m: [
        m.where(1, 2, 3.0),
        m.where(MATRIX, 1, 0),
        m.where(0, True, False),
    ],
    "where, weak": lambda m: [m.where(MATRIX, 2, MATRIX.astype(d)) for d in ("int8", "float16")],
    "where, promoted": lambda m: m.where(MATRIX, A([1], np.uint8), A([-1], np.int8)),
    "where, empty": lambda m: m.where(np.zeros((0, 1)), np.ones(3), 0),
    "where, complex": lambda m: m.where(MATRIX * 1j, 1j, MATRIX),
}


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_as_in_jax(call, x64):
    with jax.enable_x64(x64):
        ours, stock = call(nx), call(jnp)
    assert_same(ours, stock, tolerance=0)
    assert [x.weak_type for x in jax.tree.leaves(ours)] == [
        x.weak_type for x in jax.tree.leaves(stock)
    ]


def test_fill_values():
    assert [x.tolist() for x in nx.nonzero(np.zeros((0, 2)), size=1, fill_value=5)] == [[5], [5]]
    assert nx.flatnonzero(A([0, 1]), size=2, fill_value=1.5).tolist() == [1.0, 1.5]
    filled = jax.vmap(lambda fill: nx.argwhere(A([[0, 1]]), size=2, fill_value=(fill, 0)))(
        A([7, 8])
    )
    assert filled.tolist() == [[[0, 1], [7, 0]], [[0, 1], [8, 0]]]


def test_under_debugging_options():
    np.full(5000, np.nan, np.float32)  # freed at once, for the next result to find
    with jax.debug_nans(True):
        assert nx.unique(jnp.arange(5000.0) % 3).tolist() == [0, 1, 2]
    with jax.disable_jit():
        assert nx.unravel_index(3, (2, 3)) == (1, 0)
    with jax.numpy_dtype_promotion("strict"):
        assert jax.grad(lambda x: nx.where(x > 1, x, 0).sum())(jnp.arange(3.0)).tolist() == [
            0,
            0,
            1,
        ]


def test_where_selects_random_keys():
    keys = jax.random.split(jax.random.key(0))
    assert (nx.where(A([True, False]), keys, keys[::-1]) == keys[0]).all()


def test_subnormals_are_not_zero():
    x = A([1e-45, 0.0, -0.0, -1e-45], np.float32)
    assert (nx.count_nonzero(x), nx.count_unique(x)) == (2, 3)
    assert nx.flatnonzero(x).tolist() == [0, 3]
    assert nx.searchsorted(x[[3, 1, 0]], x).tolist() == [2, 1, 1, 0]
    assert jax.grad(lambda y: nx.where(x, y, 0).sum())(np.ones(4)).tolist() == [1, 0, 0, 1]


def test_bincount_drops_a_huge_id_and_sums_halves_widely():
    with jax.enable_x64():
        assert nx.bincount(A([2**32 + 1, -(2**63), 1]), length=3).tolist() == [1, 1, 0]
    assert nx.bincount(np.zeros(4096, int), jnp.ones(4096, jnp.bfloat16)).tolist() == [4096]
    assert nx.bincount(A([127], np.int8), length=300)[127] == 1


def test_derivatives_without_a_size():
    x = A([2.0, 1.0, 2.0, 1.0])
    assert jax.grad(lambda x: nx.unique(x) @ A([3.0, 5.0]))(x).tolist() == [5, 3, 0, 0]
    assert jax.grad(lambda w: nx.bincount(A([0, 2, 2, 0]), w)[2])(x).tolist() == [0, 1, 1, 0]


def test_a_new_length_compiles_nothing(caplog):
    def run(count):
        x = jnp.asarray(np.minimum(np.arange(100, dtype=np.int32), count))
        nonzero = nx.nonzero(jnp.asarray(np.arange(100) < count))[0]
        return [len(y) for y in (nonzero, nx.unique(x, True, True, True)[3], nx.bincount(x))]

    run(1)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        assert [run(n) for n in (0, 7, 60)] == [[0, 1, 1], [7, 8, 8], [60, 61, 61]]
    assert not caplog.records


def test_nonzero_of_a_large_array_without_a_size():
    x = np.zeros(2**24 + 5, bool)
    x[[3, -1]] = True
    assert nx.flatnonzero(x).tolist() == [3, 2**24 + 4]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (jax.vmap(nx.searchsorted, (None, 0)), [(5000,), (300, 2)]),
        (nx.where, [(1, 500), (300, 1), ()]),
    ],
)
def test_shared_operands_are_not_copied(function, shapes):
    assert "broadcast(" not in compiled_text(
        function, *(draw(shape, "float32") for shape in shapes)
    )


@pytest.mark.parametrize("transformation", [jax.jit, jax.vmap])
@pytest.mark.parametrize(
    ("function", "argument"),
    [
        *((f, "size") for f in (nx.unique, nx.nonzero, nx.flatnonzero, nx.argwhere, nx.where)),
        (nx.bincount, "length"),
    ],
)
def test_a_missing_size_is_named(function, argument, transformation):
    with pytest.raises(jax.errors.ConcretizationTypeError, match=f"static `{argument}`"):
        transformation(function)(MATRIX if transformation is jax.vmap else MATRIX[0])
    with pytest.raises(jax.errors.ConcretizationTypeError, match=f"`{argument}` sets a shape"):
        transformation(lambda n: function(MATRIX[0], **{argument: n}))(MATRIX[0])
    with pytest.raises(ValueError, match=f"{argument}=-1"):
        function(MATRIX[0], **{argument: -1})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nx.searchsorted(MATRIX, 1), ValueError, r"\(2, 3\) and v of shape \(\)"),
        (lambda: nx.searchsorted(MATRIX, MATRIX.T), ValueError, r"\(3, 2\)"),
        (lambda: nx.searchsorted(1, 1), ValueError, "1-dimensional"),
        (lambda: nx.searchsorted(MATRIX[0], 1, "middle"), ValueError, "side .* 'middle'"),
        (lambda: nx.searchsorted(MATRIX[0], 1, method="x"), ValueError, "method"),
        (lambda: nx.searchsorted(MATRIX[0], 1, sorter=MATRIX), ValueError, "sorter"),
        (lambda: nx.searchsorted(A([]), 1, sorter=A([0])), ValueError, "sorter"),
        (lambda: nx.searchsorted(MATRIX[0], 1, sorter=np.ones(3)), TypeError, "sorter"),
        (lambda: nx.unique(MATRIX, axis=2), ValueError, "axis 2"),
        (lambda: nx.unique(MATRIX, size=1.5), TypeError, "size"),
        (lambda: nx.unique(A([]), size=1), ValueError, "fill_value"),
        (lambda: nx.count_nonzero(MATRIX, (0, -2)), ValueError, "axis must not repeat"),
        (lambda: nx.nonzero(1), ValueError, "at least one axis"),
        (lambda: nx.nonzero(MATRIX, size=1, fill_value=(1, 2, 3)), ValueError, "fill_value"),
        (lambda: nx.nonzero(MATRIX, size=1, fill_value=A([1, 2])), ValueError, "fill_value"),
        (lambda: nx.unravel_index(1, MATRIX), ValueError, "shape"),
        (lambda: nx.bincount(np.ones(3)), TypeError, "x must have an integer type"),
        (lambda: nx.bincount(MATRIX), ValueError, r"1-dimensional; got shape \(2, 3\)"),
        (lambda: nx.bincount(MATRIX[0], np.ones(2)), ValueError, r"weights .* \(3,\); got \(2,\)"),
        (lambda: nx.bincount(MATRIX[0], length=2**31), ValueError, "length must be at most"),
        (lambda: nx.where(MATRIX, np.ones(2), 0), ValueError, r"\(2, 3\), \(2,\) and \(\)"),
        (lambda: nx.where(MATRIX, 1), ValueError, "x and y must be given together"),
        (lambda: nx.where(MATRIX, 1, 0, size=2), ValueError, "size"),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
