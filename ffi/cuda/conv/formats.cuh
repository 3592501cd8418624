// How each float dtype is stored, and the type that it is computed in.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/narrow_float.h"
#include "cuda/threads.cuh"

namespace numr {

template <typename T>
struct WideFloats {
  using Stored = T;
  using Real = T;
  NUMR_DEVICE T Decode(T value) const { return value; }
  NUMR_DEVICE T Encode(T value) const { return value; }
};

struct Halves {
  using Stored = uint16_t;
  using Real = float;
  NUMR_DEVICE float Decode(uint16_t bits) const { return __half2float(__ushort_as_half(bits)); }
  NUMR_DEVICE uint16_t Encode(float value) const {
    return __half_as_ushort(__float2half_rn(value));
  }
};

struct BrainHalves : BFloat16Format {
  using Stored = uint16_t;
  using Real = float;
  NUMR_DEVICE uint16_t Encode(float value) const {
    return __bfloat16_as_ushort(__float2bfloat16_rn(value));
  }
};

// The hardware's conversions saturate, which JAX's do not.
struct Quarters : NarrowFormat {
  using Stored = uint8_t;
  using Real = float;
};

template <typename Visitor>
void VisitFormat(DType dtype, Visitor visit) {
  if (dtype.bytes == 8) return visit(WideFloats<double>());
  if (dtype.bytes == 4) return visit(WideFloats<float>());
  if (dtype.bytes == 1) return visit(Quarters{NarrowFormat(dtype)});
  dtype.mantissa_bits == 7 ? visit(BrainHalves()) : visit(Halves());
}

}  // namespace numr
