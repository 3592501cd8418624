"""`accelerate` and `explain`, which put the kernels into programs written for stock JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from numr_jax._accelerate.report import Report
from numr_jax._accelerate.rewrite import call_rewritten, rewrite
from numr_jax._accelerate.state import NnxCall, may_hold_nnx_objects, with_counters_as_arrays
from numr_jax._accelerate.static import check_holds_no_tracer, join, split, trace


def accelerate[**Args, Result](fun: Callable[Args, Result]) -> Callable[Args, Result]:
    """Returns `fun` with JAX's operations replaced by our kernels, wherever those are faster.

    It replaces sorts, top-k, searches, convolutions and solvers at any depth, in other libraries'
    code and in custom derivative rules too. It composes with `jit`, `vmap` and `grad` in any order.

    Like `jax.jit`, it traces and compiles `fun`, which must be pure, once for each set of argument
    types. Arguments that are not arrays, Python numbers included, are static.

    >>> median = nx.accelerate(jnp.median)
    >>> median(jnp.arange(202.0).reshape(2, 101), axis=1).tolist()
    [50.0, 151.0]
    """
    _check_callable(fun)
    plain, on_state = _compile(fun), _compile(functools.partial(NnxCall.pure, fun))

    @functools.wraps(fun, updated=())  # a jitted function's own attributes would bypass us
    def accelerated(*args: Args.args, **kwargs: Args.kwargs) -> Result:
        if may_hold_nnx_objects() and (call := NnxCall((args, kwargs))).objects:
            return call.run(on_state)
        return plain(args, kwargs)

    return accelerated


def explain(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Says which operations of `fun(*args, **kwargs)` `accelerate` replaces, and why not the rest.

    Nothing is run, and a `jax.ShapeDtypeStruct` may stand for an array. Print the report for a
    table, or read its rows.

    >>> report = nx.explain(lambda x: (jnp.sort(x), jnp.sort(x[:2])), jnp.zeros(1000))
    >>> [(row.operation, row.operands, row.native) for row in report]
    [('sort', 'float32[1000]', True), ('sort', 'float32[2]', False)]
    """
    _check_callable(fun)
    jaxpr, _, _ = trace(fun, *args, **kwargs)
    return Report(rewrite(jaxpr)[1])


def _compile(fun: Callable[..., Any]) -> Callable[[Any, dict[str, Any]], Any]:
    def flat(static: Any, *arrays: Any) -> Any:
        args, kwargs = join(static, arrays)
        result = call_rewritten(False, fun, *args, **kwargs)
        rest, results = split(with_counters_as_arrays(result, (*args, *kwargs.values())))
        check_holds_no_tracer(rest)
        return rest, results

    flat.__name__ = getattr(fun, "__name__", "accelerated")
    compiled = jax.jit(flat, inline=True)

    def call(args: Any, kwargs: dict[str, Any]) -> Any:
        static, arrays = split((args, kwargs))
        return join(*compiled(static, *arrays))

    return call


def _check_callable(fun: Any) -> None:
    if not callable(fun):
        raise TypeError(f"fun must be callable; got {type(fun).__name__}")
