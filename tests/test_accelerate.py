"""accelerate and explain, on programs written for stock JAX."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.scipy import linalg
from jax.sharding import AxisType

import numr_jax as nx
from tests.data import assert_identical, draw
from tests.ops import (
    arrays,
    ascending,
    assert_same,
    coarse,
    dominant,
    gradient_of,
    integers,
    is_float,
    normal,
    positive,
    small,
)
from tests.test_sharding import make_mesh, place

STOCK_OPERATIONS = (
    r"stablehlo\.(sort|convolution|triangular_solve|cholesky)|chlo\.top_k|@(lapack|cu|mhlo.topk)\w*"
)


def lowered(function, *inputs):
    return jax.jit(function).lower(*inputs).as_text()


def targets(function, *inputs):
    return set(re.findall(r"custom_call @numr_(\w+)", lowered(function, *inputs)))


def check(accelerated, stock, *inputs, tolerance=2e-4):
    """The results are the same, and only kernels compute them."""
    assert_same(jax.jit(accelerated)(*inputs), jax.jit(stock)(*inputs), tolerance)
    text = lowered(accelerated, *inputs)
    assert "@numr_" in text
    assert not re.findall(STOCK_OPERATIONS, text)


def conv(x, w, **options):
    options = {"window_strides": (1, 1), "padding": "SAME"} | options
    return lax.conv_general_dilated(x, w, **options)


def lu_solve(a, b):
    return linalg.lu_solve(linalg.lu_factor(a), b, 1)


NHWC = ("NHWC", "HWIO", "NHWC")
PROGRAMS = {
    "sort": (partial(jnp.sort, axis=0, descending=True), normal(30, 3)),
    "argsort": (jnp.argsort, coarse(2, 40)),
    "payloads": (lambda *x: lax.sort(x), coarse(50), normal(50), integers(0, 9, 50)),
    "two keys": (lambda *x: lax.sort(x, 0, num_keys=2), *[coarse(40, 2)] * 2, normal(40, 2)),
    "quantile": (lambda x: jnp.quantile(x, np.float32([0.1, 0.55])), normal(99)),
    "permutation": (lambda x: jax.random.permutation(jax.random.key(1), x), normal(70)),
    "top_k": (lambda x: lax.top_k(x, 5), normal(3, 200)),
    "searchsorted": (partial(jnp.searchsorted, side="right"), ascending(30), normal(9, 9)),
    "interp": (jnp.interp, normal(99), ascending(9), normal(9)),
    "conv": (partial(conv, window_strides=(2, 1)), normal(2, 3, 20, 19), small(4, 3, 3, 3)),
    "depthwise": (
        partial(conv, dimension_numbers=NHWC, feature_group_count=6),
        normal(2, 8, 8, 6),
        small(3, 3, 1, 12),
    ),
    "conv_transpose": (
        partial(lax.conv_transpose, strides=(2,), padding="SAME"),
        normal(2, 400, 4),
        small(4, 4, 3),
    ),
    "convolve": (jnp.convolve, normal(1000), small(35)),
    "solve": (jnp.linalg.solve, dominant(12), normal(12, 9)),
    "inv": (jnp.linalg.inv, dominant(12)),
    "det": (lambda a: jnp.linalg.det(a / 1.5), dominant(10)),
    "slogdet": (lambda a: tuple(jnp.linalg.slogdet(a)), dominant(12)),
    "lu": (lambda a: lax.linalg.lu(a[:, :10]), dominant(12)),
    "lu_solve": (lu_solve, dominant(12), normal(12, 9)),
    "cholesky": (partial(jnp.linalg.cholesky, upper=True), positive(11)),
    "cho_solve": (
        lambda a, b: linalg.cho_solve(linalg.cho_factor(a + a.T), b),
        positive(11),
        normal(11, 17),
    ),
    "from the right": (
        partial(lax.linalg.triangular_solve, lower=True, transpose_a=True),
        positive(10),
        normal(20, 10),
    ),
    "many right sides": (partial(linalg.solve_triangular, trans=1), positive(5), normal(5, 53_000)),
}
every_program = pytest.mark.parametrize("name", PROGRAMS)


def program(name, batch=None):
    function, *makers = PROGRAMS[name]
    draws = [arrays(*makers)(seed) for seed in range(batch or 1)]
    return function, [
        jnp.stack(x) if batch else jnp.asarray(x[0]) for x in zip(*draws, strict=True)
    ]


@every_program
def test_each_operation_is_replaced(name):
    function, inputs = program(name)
    check(nx.accelerate(function), function, *inputs)
    assert_same(nx.accelerate(function)(*inputs), function(*inputs), 2e-4)
    report = nx.explain(function, *inputs)
    assert report
    assert all(row.native for row in report)


@every_program
def test_vmap_in_either_order(name):
    function, batch = program(name, 3)
    check(jax.vmap(nx.accelerate(function)), jax.vmap(function), *batch)
    in_axes = [0] + [None] * (len(batch) - 1)
    mapped, inputs = jax.vmap(function, in_axes), [batch[0], *(x[0] for x in batch[1:])]
    check(nx.accelerate(mapped), mapped, *inputs)


@pytest.mark.parametrize("name", [name for name in PROGRAMS if "sort" not in name[1:]])
def test_grad_in_either_order(name):
    function, inputs = program(name)
    gradient = gradient_of(function, inputs)
    check(gradient_of(nx.accelerate(function), inputs), gradient, *inputs, tolerance=1e-3)
    assert_same(nx.accelerate(gradient)(*inputs), jax.jit(gradient)(*inputs), 1e-3)
    assert targets(nx.accelerate(gradient), *inputs)


@pytest.mark.parametrize("name", ["conv", "depthwise", "conv_transpose"])
@pytest.mark.parametrize("per_example", [False, True])
def test_the_weight_gradients_that_jax_wrote_are_recognised(name, per_example):
    function, inputs = program(name, 3 * per_example)
    gradient = gradient_of(function, inputs)
    gradient = jax.vmap(gradient) if per_example else gradient
    check(nx.accelerate(gradient), gradient, *inputs)
    assert "conv_weight_gradient" in targets(nx.accelerate(gradient), *inputs)


@settings(max_examples=25)
@given(st.integers(0, 2**32))
def test_the_gradients_of_any_convolution(seed):
    rng = np.random.default_rng(seed)
    groups, channels, filters, *steps = rng.integers(1, 4, 11).tolist()
    function = partial(
        conv,
        window_strides=steps[:2],
        padding=rng.integers(0, 4, (2, 2)).tolist(),
        lhs_dilation=steps[2:4],
        rhs_dilation=steps[4:6],
        feature_group_count=groups,
    )
    inputs = arrays(
        normal(9, groups * channels, 17, 19), small(groups * filters, channels, *steps[6:])
    )
    gradient = gradient_of(function, inputs(seed))
    assert_same(nx.accelerate(gradient)(*inputs(seed)), jax.jit(gradient)(*inputs(seed)), 1e-3)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32"])
def test_ties_and_special_values_fall_as_in_jax(dtype):
    x = jnp.asarray(draw((300,), dtype, "few values"))
    x = x.at[::7].set(np.nan).at[1::9].set(-0.0).at[2::9].set(0) if is_float(x) else x

    def ranks(x):
        return jnp.sort(x), jnp.argsort(x, descending=True), jnp.lexsort((x, x[::-1]))

    jax.tree.map(assert_identical, nx.accelerate(ranks)(x), ranks(x))


@pytest.mark.parametrize(
    ("name", "target"), [("solve", "solve"), ("inv", "inv"), ("searchsorted", "searchsorted")]
)
def test_wholes_are_one_kernel_under_vmap_too(name, target):
    function, batch = program(name, 6)
    assert targets(nx.accelerate(jax.vmap(function)), *batch) == {target}
    grid = [x.reshape(2, 3, *x.shape[1:]) for x in batch]
    assert targets(nx.accelerate(jax.vmap(jax.vmap(function))), *grid) == {target}


def test_a_batch_of_small_products(on_cpu):
    def function(a, b):
        return jnp.einsum("kbi,bjk->bij", a, b) @ b @ jnp.linalg.cholesky(b.mT @ b + jnp.eye(5))

    inputs = arrays(small(5, 600, 4), small(600, 6, 5))(0)
    gradient = gradient_of(function, inputs)
    check(nx.accelerate(function), function, *inputs)
    check(gradient_of(nx.accelerate(function), inputs), gradient, *inputs)
    check(nx.accelerate(gradient), gradient, *inputs)
    assert "dot_general" not in lowered(nx.accelerate(function), *inputs)

    def square(a, **options):
        return jnp.matmul(a, a, **options), jnp.linalg.inv(a)

    a = inputs[1][:, 1:]
    assert targets(jax.vmap(nx.accelerate(square)), a) == {"small_products", "inv"}
    assert not nx.explain(jnp.matmul, a, a)  # no solver is near
    with jax.enable_x64():
        assert targets(nx.accelerate(partial(square, preferred_element_type="f8")), a) == {"inv"}


def test_a_name_alone_is_not_trusted():
    @jax.jit
    def solve(a, b):
        return jnp.linalg.solve(a.T, b)

    check(nx.accelerate(solve), solve, *program("solve")[1])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.nonzero(x > 0, size=70, fill_value=(-1, -2)),
        jax.vmap(lambda x: jnp.flatnonzero(x > 0, size=9), 1),
        lambda x: jnp.unique(jnp.rint(x), size=9, return_counts=True),
        lambda x: jnp.searchsorted(x[0], x, sorter=jnp.argsort(x[0])),
        lambda x: jax.vmap(jnp.searchsorted, (1, None))(jnp.sort(x, 0), x),
        lambda x: jax.vmap(jnp.searchsorted, 1)(jnp.sort(x, 0), x),
    ],
)
def test_other_forms(function):
    x = draw((10, 20), "float32")
    assert_same(nx.accelerate(function)(x), function(x))


@jax.custom_jvp
def with_jvp(x):
    return jnp.sort(x)


with_jvp.defjvp(lambda x, dx: (with_jvp(*x), dx[0] * jnp.sort(2 * x[0])))


@jax.custom_vjp
def with_vjp(x):
    return jnp.sort(x)


with_vjp.defvjp(lambda x: (jnp.sort(x), jnp.sort(-x)), lambda kept, dy: (jnp.sort(dy) * kept,))

MATRIX = positive(40)(np.random.default_rng(0)) + 2 * np.eye(40, dtype="f4")
CONTEXTS = {
    "jit": jax.jit(jnp.sort),
    "scan": lambda x: lax.scan(lambda x, _: (jnp.sort(jnp.sin(3 * x)), None), x, length=2)[0],
    "cond": lambda x: lax.cond(x[0] > 0, jnp.sort, lambda x: jnp.sort(-x), x),
    "checkpoint": jax.checkpoint(lambda x: jnp.sort(x) ** 2),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "custom_linear_solve": lambda x: lax.custom_linear_solve(
        lambda v: MATRIX @ v,
        x,
        lambda _, b: jnp.linalg.solve(MATRIX, b),
        lambda _, b: jnp.linalg.solve(MATRIX.T, b),
    ),
    "accelerate": nx.accelerate(jnp.sort),
}


@pytest.mark.parametrize("function", CONTEXTS.values(), ids=CONTEXTS)
def test_it_reaches_inside(function):
    x = draw((40,), "float32")
    gradient = gradient_of(function, [x])
    check(nx.accelerate(function), function, x)
    check(gradient_of(nx.accelerate(function), [x]), gradient, x)
    check(nx.accelerate(gradient), gradient, x)


def test_it_reaches_inside_while():
    def function(x):
        return lax.while_loop(lambda x: jnp.sort(x)[0] < 3, lambda x: jnp.sort(x) + 1, x)

    check(nx.accelerate(function), function, draw((40,), "float32"))


def test_a_second_derivative_keeps_the_custom_rule():
    x = draw((40,), "float32")
    ours, stock = (
        gradient_of(gradient_of(f, [x]), [x]) for f in (nx.accelerate(with_jvp), with_jvp)
    )
    check(ours, stock, x)


@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("name", ["payloads", "top_k", "searchsorted", "solve", "lu"])
def test_a_sharded_batch_stays_on_the_kernels(name, kind, on_cpu):
    function, batch = program(name, 8)
    mesh = make_mesh(AxisType.Explicit if kind == "explicit" else AxisType.Auto)
    mapped = jax.vmap(function)
    expected = jax.jit(mapped)(*batch)
    if kind == "shard_map":
        mapped = jax.shard_map(mapped, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    sharded = place(batch, mesh, [jax.P("x")] * len(batch))
    with jax.set_mesh(mesh):
        compiled = jax.jit(nx.accelerate(mapped)).lower(*sharded).compile()
        assert "numr_" in compiled.as_text()
        assert "all-gather" not in compiled.as_text()
        assert_same(compiled(*sharded), expected, 2e-4)


@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_data_parallel_gradients(kind, on_cpu):
    mesh = make_mesh(AxisType.Explicit if kind == "explicit" else AxisType.Auto)
    x, w = arrays(normal(8, 6, 12, 12), small(6, 1, 3, 3))(0)
    layer, specs = partial(conv, feature_group_count=6), (jax.P("x"), jax.P())
    expected = gradient_of(layer, [x, w])(x, w)
    if kind == "shard_map":
        layer = jax.shard_map(layer, mesh=mesh, in_specs=specs, out_specs=specs[0])
    sharded = place([x, w], mesh, specs)
    for gradient in (
        gradient_of(nx.accelerate(layer), [x, w]),
        nx.accelerate(gradient_of(layer, [x, w])),
    ):
        with jax.set_mesh(mesh):
            compiled = jax.jit(gradient).lower(*sharded).compile()
        assert "numr_conv_weight_gradient" in compiled.as_text()
        assert "all-gather" not in compiled.as_text()
        assert_same(compiled(*sharded), expected, 2e-4)


TINY = {
    "sort": (jnp.sort, normal(4)),
    "searchsorted": (lambda v: jnp.searchsorted(jnp.arange(5.0), v) * v, normal()),
    "conv": (conv, normal(1, 1, 4, 4), small(1, 1, 3, 3)),
    "triangle": (linalg.solve_triangular, positive(3), normal(3)),
    "solve": (jnp.linalg.solve, dominant(2), normal(2)),
}


@pytest.mark.parametrize("name", TINY)
def test_a_tiny_operation_is_left_alone_until_vmap_enlarges_it(name):
    function, *makers = TINY[name]
    inputs = arrays(*makers)(0)
    accelerated = nx.accelerate(function)
    assert not targets(accelerated, *inputs)
    assert "too small" in str(nx.explain(function, *inputs))
    assert_same(*(gradient_of(f, inputs)(*inputs) for f in (accelerated, function)), 1e-4)
    batch = [np.stack(x) for x in zip(*map(arrays(*makers), range(300)), strict=True)]
    check(jax.vmap(accelerated), jax.vmap(function), *batch)
    check(*(jax.vmap(gradient_of(f, inputs)) for f in (accelerated, function)), *batch)


@pytest.mark.parametrize(
    ("function", "shapes", "dtype", "reason"),
    [
        (jnp.sort, [(99,)], "complex64", "no kernel for complex64"),
        (jnp.convolve, [(999,), (9,)], "complex64", "no kernel for complex64"),
        (jnp.convolve, [(99999,), (3,)], "float32", "so short a filter"),
        (jnp.correlate, [(99999,)] * 2, "float32", "too small"),
        (conv, [(1, 3, 64, 64), (3, 3, 1, 1)], "float32", "few channels"),
        (
            partial(conv, window_strides=(1, 1, 1)),
            [(1, 2, 9, 9, 9)] * 2,
            "float32",
            "3 spatial axes",
        ),
        (partial(jnp.where, True), [(9999,)] * 2, "float32", "No operation"),
    ],
)
def test_what_is_left_alone(function, shapes, dtype, reason):
    inputs = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    assert reason in str(nx.explain(function, *inputs))
    assert not targets(nx.accelerate(function), *inputs)


def test_some_thousand_sides_of_a_small_triangle_are_left_to_blas(on_cpu):
    inputs = np.eye(16, dtype="f4"), np.ones((16, 4096), "f4")
    assert not targets(nx.accelerate(linalg.solve_triangular), *inputs)


@pytest.mark.parametrize("from_the_left", [True, False])
def test_a_triangle_that_a_vmap_shares_is_left_to_blas_until_its_sides_are_many(
    from_the_left, on_cpu
):
    solve = partial(lax.linalg.triangular_solve, np.eye(8, dtype="f4"), left_side=from_the_left)
    for mapped in (jax.vmap(nx.accelerate(solve)), nx.accelerate(jax.vmap(solve))):
        assert not targets(mapped, np.ones((64, 8, 8), "f4"))
        check(mapped, jax.vmap(solve), *arrays(normal(4096, 8, 8))(0))


@pytest.mark.parametrize(
    ("levels", "shapes"),
    [
        ([None, 0], [(999, 3, 3), (999, 3, 3, 1)]),
        ([0, None], [(8, 4, 4), (300, 8, 4, 1)]),
        ([None], [(40, 40), (100, 40, 1)]),
        ([0], [(500, 4, 4), (500, 4, 40)]),
    ],
    ids=str,
)
def test_triangles_under_vmaps_get_the_kernel_in_either_order(levels, shapes):
    def mapped(function):
        for axis in levels:
            function = jax.vmap(function, (axis, 0))
        return function

    solve = partial(lax.linalg.triangular_solve, left_side=True)
    inputs = [jax.ShapeDtypeStruct(shape, "f4") for shape in shapes]
    assert targets(mapped(nx.accelerate(solve)), *inputs)
    assert targets(nx.accelerate(mapped(solve)), *inputs)


def test_what_is_left_alone_under_vmap_is_the_original_program(on_cpu):
    def products(function):
        text = jax.jit(jax.jacfwd(function)).lower(np.eye(6, dtype="f4")).as_text()
        return re.findall(r"dot_general.* : (.*)", text)

    solve = partial(linalg.solve_triangular, b=np.ones((6, 6), "f4"))
    assert products(nx.accelerate(solve)) == products(solve) != []


def test_few_wide_sides_are_left_alone_until_vmap_enlarges_them(on_cpu, monkeypatch):
    monkeypatch.setitem(
        TINY, "wide", (PROGRAMS["many right sides"][0], positive(5), normal(5, 199))
    )
    test_a_tiny_operation_is_left_alone_until_vmap_enlarges_it("wide")


def test_the_report_is_a_table():
    def function(x):
        return jnp.sort(x[:2]), nx.top_k(x, 2), lax.sort(x)

    heading, *rows, summary = str(nx.explain(function, np.zeros(99, "f4"))).splitlines()
    assert heading.split()[:3] == ["operation", "operands", "source"]
    assert re.fullmatch(r"sort +float32\[99\] +test_accelerate.py:[\d:]+ +native kernel", rows[2])
    assert summary == "2 of 3 run on native kernels."
