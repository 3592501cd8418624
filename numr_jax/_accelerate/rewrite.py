"""Walks a jaxpr, and exchanges equations for calls of the kernels.

Each replacement is traced on its own, as one `jit` equation with the same types, and put in the old
equation's place. All else stays as it was, with its effects, shardings and source lines. Custom
derivative rules are traced only when JAX needs them, so they are wrapped to be rewritten then.
"""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
from jax.core import eval_jaxpr
from jax.extend import linear_util, source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from numr_jax._accelerate import convolution, linalg, ordering, wholes
from numr_jax._accelerate.deferred import defer
from numr_jax._accelerate.replacement import Replacement, default_platform
from numr_jax._accelerate.report import Finding
from numr_jax._accelerate.static import join, trace
from numr_jax._cuda import Declined
from numr_jax._kernel import KERNELS, types_of
from numr_jax._weak_types import with_type_of

source_info_util.register_exclusion(os.path.dirname(os.path.dirname(__file__)))

_RULES: dict[str, Callable[..., Replacement | None]] = {
    "sort": ordering.replace_sort,
    "top_k": ordering.replace_top_k,
    "searchsorted": ordering.replace_searchsorted,
    "nonzero": ordering.replace_nonzero,
    "conv_general_dilated": convolution.replace_conv,
    "lu": linalg.replace_lu,
    "lu_pivots_to_permutation": linalg.replace_pivots_to_permutation,
    "cholesky": linalg.replace_cholesky,
    "triangular_solve": linalg.replace_triangular_solve,
}

_TOO_SMALL = "it is too small for a kernel to be faster"

# Once these are fast, the small matrix products around them take most of a program's time.
_SOLVERS = {"lu", "cholesky", "triangular_solve"}

# Primitives whose jaxprs are ordinary programs. Those of a Pallas kernel, say, are not.
_CALLS = {
    *("jit", "closed_call", "core_call", "eval_jaxpr", "remat2", "remat_opt"),
    *("scan", "while", "cond", "custom_linear_solve", "custom_vmap_call"),
    *("custom_jvp_call", "custom_vjp_call", "custom_lin"),
}


def rewrite(jaxpr: Any, beside_solvers: bool = False) -> tuple[Any, list[Finding]]:
    """`beside_solvers` says that it is part of a larger program, which solves or factors."""
    names = {eqn.primitive.name for eqn in _all_equations(getattr(jaxpr, "jaxpr", jaxpr).eqns)}
    return _Rewriter(beside_solvers or not names.isdisjoint(_SOLVERS)).rewrite(jaxpr)


def call_rewritten(
    beside_solvers: bool, fun: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    jaxpr, arrays, result = trace(fun, *args, **kwargs)
    jaxpr, _ = rewrite(jaxpr, beside_solvers)
    return join(result, eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *arrays))


class _Rewriter:
    """One pass over a program. A jaxpr that it holds many times is rewritten once."""

    def __init__(self, beside_solvers: bool) -> None:
        self._beside_solvers = beside_solvers
        self._rules = _RULES | ({"dot_general": linalg.replace_dot} if beside_solvers else {})
        self._call_rewritten = partial(call_rewritten, beside_solvers)
        self._platform = default_platform()
        self._rewrite_jaxpr = functools.cache(self._rewrite_jaxpr)  # type: ignore[method-assign]

    def rewrite(self, value: Any) -> tuple[Any, list[Finding]]:
        """Rewrites a jaxpr, or those in a tuple. What is unchanged is returned as it came."""
        if isinstance(value, Jaxpr):
            return self._rewrite_jaxpr(value)
        if isinstance(value, ClosedJaxpr):
            jaxpr, findings = self._rewrite_jaxpr(value.jaxpr)
            return value if jaxpr is value.jaxpr else value.replace(jaxpr=jaxpr), findings
        if isinstance(value, tuple):
            items, findings = _each(self.rewrite, value)
            return value if items is value else getattr(value, "_make", tuple)(items), findings
        return value, []

    def _rewrite_jaxpr(self, jaxpr: Jaxpr) -> tuple[Jaxpr, list[Finding]]:
        eqns, findings = _each(self._rewrite_equation, jaxpr.eqns)
        return jaxpr if eqns is jaxpr.eqns else jaxpr.replace(eqns=eqns), findings

    def _rewrite_equation(self, eqn: JaxprEqn) -> tuple[JaxprEqn, list[Finding]]:
        name, params = eqn.primitive.name, eqn.params
        if name == "call_hi_primitive":  # in newer JAX, some functions are single operations
            name, params = type(params["_prim"]).__name__.lower(), params["_prim"].params
        if eqn.primitive in KERNELS:
            return eqn, [_finding(name, eqn, KERNELS[eqn.primitive].obstacle(eqn, self._platform))]
        if name in self._rules:
            try:
                replacement = self._rules[name](*types_of(eqn.invars), **params)
            except Declined as reason:
                return eqn, [_finding(name, eqn, str(reason))]
            return self._replace(name, eqn, replacement) if replacement else (eqn, [])
        if name == "jit" and (whole := wholes.recognise(eqn, partial(_trace_at, eqn))):
            return self._replace(params["name"], eqn, whole)
        if name == "shard_map":
            return _inside_shard_map(eqn, partial(self._rewrite_call, eqn))
        return self._rewrite_call(eqn) if name in _CALLS else (eqn, [])

    def _rewrite_call(self, eqn: JaxprEqn) -> tuple[JaxprEqn, list[Finding]]:
        params, findings = dict(eqn.params), []
        for key, value in eqn.params.items():
            if key in ("jvp_jaxpr_fun", "fwd_jaxpr_thunk"):
                params[key] = _wrap(
                    value, _rewriting_results(value.call_wrapped, self._beside_solvers)
                )
            elif key == "bwd" and "Accum" not in type(value.f).__name__:  # JAX knows those by type
                params[key] = _wrap(value, partial(self._call_rewritten, value.call_wrapped))
            else:
                params[key], found = self.rewrite(value)
                # JAX's own jitted functions are traced once for all callers, without their lines.
                findings += [row._replace(source=row.source or _source(eqn)) for row in found]
        unchanged = all(params[key] is value for key, value in eqn.params.items())
        return eqn if unchanged else eqn.replace(params=params), findings

    def _replace(
        self, name: str, eqn: JaxprEqn, replacement: Replacement
    ) -> tuple[JaxprEqn, list[Finding]]:
        def stock(*operands: Any) -> list[Any]:
            return jax.tree.leaves(eqn.primitive.bind(*operands, **eqn.params))

        def native(*operands: Any) -> list[Any]:
            pairs = zip(replacement.native(*operands), eqn.outvars, strict=True)
            return [with_type_of(var.aval, result) for result, var in pairs]

        try:
            call = _as_equation(native, eqn)
            for kernel in (each for each in _all_equations([call]) if each.primitive in KERNELS):
                if reason := KERNELS[kernel.primitive].obstacle(kernel, self._platform):
                    raise Declined(reason)
            if replacement.worth >= 1:
                return call, [_finding(name, eqn, None)]
            small = replacement._replace(native=native)
            later = partial(defer, stock=stock, replacement=small, rewritten=self._call_rewritten)
            return _as_equation(later, eqn), [_finding(name, eqn, _TOO_SMALL)]
        except Exception as reason:  # whatever we refuse, for a limit or a sharding, still works
            return eqn, [_finding(name, eqn, str(reason))]


def _each(rewrite: Callable[[Any], Any], items: Sequence[Any]) -> tuple[Any, list[Finding]]:
    pairs = list(map(rewrite, items))
    results = [result for result, _ in pairs]
    unchanged = all(result is item for result, item in zip(results, items, strict=True))
    return items if unchanged else results, [finding for _, found in pairs for finding in found]


def _wrap(rule: linear_util.WrappedFun, function: Callable[..., Any]) -> linear_util.WrappedFun:
    return linear_util.wrap_init(function, debug_info=rule.debug_info)


def _rewriting_results(make_jaxpr: Callable[..., Any], beside_solvers: bool) -> Callable[..., Any]:
    rewritten = functools.cache(lambda jaxpr: rewrite(jaxpr, beside_solvers)[0])

    def make_rewritten(*arguments: Any) -> Any:
        jaxpr, *rest = make_jaxpr(*arguments)
        return rewritten(jaxpr), *rest

    return make_rewritten


def _trace_at(eqn: JaxprEqn, function: Callable[..., Any], avals: Sequence[Any]) -> Any:
    with eqn.ctx.manager, jax.disable_jit(False):
        return jax.make_jaxpr(function)(*avals)


def _inside_shard_map(eqn: JaxprEqn, compute: Callable[[], Any]) -> Any:
    """Calls `compute` in the context of the body of `eqn`, whose types depend on it."""
    results: list[Any] = []
    mapped = jax.shard_map(
        lambda: results.append(compute()),
        mesh=eqn.params["mesh"],
        axis_names=eqn.params["newly_manual_axes"],
        check_vma=eqn.params["check_vma"],
        in_specs=(),
        out_specs=None,
    )
    _trace_at(eqn, mapped, [])
    return results[0]


def _as_equation(function: Callable[..., Any], eqn: JaxprEqn) -> JaxprEqn:
    """A call of `function` that can take the place of `eqn`."""
    traced = _trace_at(eqn, jax.jit(function), types_of(eqn.invars))
    if [*traced.out_avals] != types_of(eqn.outvars):
        raise Declined("the kernel's result would have another type or sharding")
    call = traced.eqns[0] if len(traced.eqns) == 1 else None
    if not call or (call.invars, call.outvars) != (traced.jaxpr.invars, traced.jaxpr.outvars):
        raise Declined("there is nothing to compute")
    return call.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info)


def _all_equations(eqns: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    pending, seen = list(eqns), set[Jaxpr]()
    while pending:
        yield (eqn := pending.pop())
        for jaxpr in set(jaxprs_in_params(eqn.params)) - seen:
            seen.add(jaxpr)
            pending += jaxpr.eqns


def _finding(name: str, eqn: JaxprEqn, reason: str | None) -> Finding:
    avals = types_of(eqn.invars)
    operands = ", ".join(f"{aval.dtype}[{','.join(map(str, aval.shape))}]" for aval in avals)
    return Finding(name, operands, _source(eqn), reason)


def _source(eqn: JaxprEqn) -> str:
    return os.path.basename(source_info_util.summarize(eqn.source_info).split(" (")[0])
