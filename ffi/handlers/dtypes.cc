// The dtypes that have kernels.
#include <algorithm>

#include "handlers/xla_call.h"

namespace numr {
namespace {

struct Entry {
  ffi::DataType type;
  std::string_view name;
  DType dtype;
};

using enum ffi::DataType;
constexpr Entry kEntries[] = {
    {F32, "float32", kFloatDType<float>},
    {F64, "float64", kFloatDType<double>},
    {S32, "int32", {DType::kSigned, 4}},
    {S64, "int64", {DType::kSigned, 8}},
    {S16, "int16", {DType::kSigned, 2}},
    {S8, "int8", {DType::kSigned, 1}},
    {PRED, "bool", {DType::kUnsigned, 1}},
    {U8, "uint8", {DType::kUnsigned, 1}},
    {U16, "uint16", {DType::kUnsigned, 2}},
    {U32, "uint32", {DType::kUnsigned, 4}},
    {U64, "uint64", {DType::kUnsigned, 8}},
    {BF16, "bfloat16", {DType::kFloat, 2, 0x7f80, 7}},
    {F16, "float16", {DType::kFloat, 2, 0x7c00, 10}},
    {F8E5M2, "float8_e5m2", {DType::kFloat, 1, 0x7c, 2}},
    {F8E4M3FN, "float8_e4m3fn", {DType::kFloat, 1, 0x7e, 3}},  // it has no infinity
};

DType Find(auto key, auto field) {
  const Entry* const entry = std::ranges::find(kEntries, key, field);
  Require(entry != std::end(kEntries), "there is no kernel for this dtype");
  return entry->dtype;
}

}  // namespace

DType DTypeOf(ffi::DataType type) { return Find(type, &Entry::type); }
DType DTypeNamed(std::string_view name) { return Find(name, &Entry::name); }

}  // namespace numr
