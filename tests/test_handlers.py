"""Handlers that are called directly, with shapes, dtypes and attributes that do not fit."""

from dataclasses import dataclass, replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numr_jax._accelerate.rewrite import _all_equations
from numr_jax._kernel import KERNELS, types_of
from numr_jax._library import _MODULE
from numr_jax._small_products import multiply
from tests.data import draw
from tests.ops import NATIVE_OPS, gradient_of

pytestmark = pytest.mark.usefixtures("on_cpu")

every_target = pytest.mark.parametrize("target", sorted(_MODULE.targets()))


def any_bits(shape, dtype):
    return draw((*shape, np.dtype(dtype).itemsize), "uint8", "any bits").view(dtype)[..., 0]


@dataclass(frozen=True)
class Call:
    target: str
    types: tuple  # (shape, dtype) of the operands, and then of the results
    operand_count: int
    attributes: dict

    def with_type(self, position, shape=None, dtype=None):
        types = list(self.types)
        types[position] = (
            types[position][0] if shape is None else shape,
            dtype or types[position][1],
        )
        return replace(self, types=tuple(types))

    def error(self):
        """Runs the call on arbitrary bits. Any error must be the handler's own."""
        operands = [any_bits(*type_) for type_ in self.types[: self.operand_count]]
        results = [jax.ShapeDtypeStruct(*type_) for type_ in self.types[self.operand_count :]]
        attributes = {name: np.int64(value) for name, value in self.attributes.items()}
        try:
            jax.block_until_ready(jax.ffi.ffi_call(self.target, results)(*operands, **attributes))
        except Exception as error:
            assert "INVALID_ARGUMENT: numr_jax: " in str(error), self
            return str(error)


@cache
def valid_calls():
    """For each target, the call with the most arrays that a public function makes."""
    programs = [(op.ours, op.inputs()) for op in NATIVE_OPS]
    programs += [(gradient_of(f, xs), xs) for f, xs in programs if "conv2d" in str(f)]
    products = lambda a, b: multiply(a, b, transposed_a=False, transposed_b=True)  # noqa: E731
    programs.append((products, [jnp.ones((2, 3, 4)), jnp.ones((2, 5, 4))]))
    calls = []
    for function, inputs in programs:
        for eqn in _all_equations(jax.make_jaxpr(function)(*inputs).eqns):
            if kernel := KERNELS.get(eqn.primitive):
                operands, results = types_of(eqn.invars), types_of(eqn.outvars)
                emit = kernel._call("cpu", operands, results, 1, eqn.params)
                types = tuple((aval.shape, aval.dtype) for aval in operands + results)
                calls.append(Call(*emit.args, types, len(operands), emit.keywords["attributes"]))
    return {call.target: call for call in sorted(calls, key=lambda call: len(call.types))}


@every_target
def test_an_inconsistent_call_is_refused(target):
    call = valid_calls()[target]
    assert call.error() is None
    batched = replace(call, types=tuple(((2, *shape), dtype) for shape, dtype in call.types))
    assert batched.error() is None

    assert replace(call, types=call.types[call.operand_count :], operand_count=0).error()
    assert replace(call, attributes={}).error()
    assert replace(call, attributes={**call.attributes, "wanted": 2**20 - 1}).error()
    for position, (shape, _) in enumerate(call.types):
        assert batched.with_type(position, (3, *shape)).error(), position
        assert call.with_type(position, dtype="complex64").error(), position
        if position >= call.operand_count and "conv" not in target:  # which converts as it stores
            assert call.with_type(position, dtype="float16").error(), position


@every_target
def test_any_other_change_is_refused_or_harmless(target):
    """Some of these are consistent. Under AddressSanitizer, those show that they stay in bounds."""
    call = valid_calls()[target]
    changed = []
    for position, (shape, _) in enumerate(call.types):
        changed += [
            call.with_type(position, dtype=dtype) for dtype in ("int8", "uint32", "float16")
        ]
        changed.append(call.with_type(position, shape[1:]))
        for axis, size in enumerate(shape):
            shapes = ((*shape[:axis], other, *shape[axis + 1 :]) for other in (0, 64 * size))
            changed += [call.with_type(position, other) for other in shapes]
    for name, value in call.attributes.items():
        for index in np.ndindex(np.shape(value)):
            for other in (-1, 70, 2**63 - 1):
                values = np.array(value, np.int64)
                values[index] = other
                changed.append(replace(call, attributes={**call.attributes, name: values[()]}))
    assert sum(map(bool, map(Call.error, changed))) >= len(changed) // 3
