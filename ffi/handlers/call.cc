#include "handlers/call.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <stdexcept>

namespace numr {

void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

int64_t Product(Dims dims) {
  return std::accumulate(dims.begin(), dims.end(), int64_t{1}, std::multiplies<>());
}

AxisShape Array::Rows(int64_t trailing) const {
  Require(trailing >= 0 && trailing < std::ssize(dims), "an array has too few axes");
  const size_t axis = dims.size() - 1 - trailing;
  return {Product(dims.first(axis)), dims[axis], Product(dims.last(trailing))};
}

Array Call::OnlyResult() const {
  const auto result = Result(0);
  Require(result.has_value(), "no result is wanted");
  return *result;
}

Dims Batched::batch() const {
  Require(std::ssize(array.dims) >= core_rank, "an array has too few axes");
  return array.dims.first(array.dims.size() - core_rank);
}

Broadcast Call::BatchOf(Batched result, std::initializer_list<Batched> operands) const {
  const Dims batch = result.batch();
  std::array<Dims, Broadcast::kMostOperands> all;
  size_t count = 0;
  for (const Batched& operand : operands) {
    const Dims dims = all.at(count++) = operand.batch();
    // On several devices, a shared axis may hold several copies (see numr_jax/_ffi_call.py).
    const auto fits = [&](int64_t size, int64_t full) {
      return size == full || size == 1 || (size > 1 && size <= Attribute("partitions"));
    };
    Require(std::ranges::equal(dims, batch, fits), "the batch axes do not broadcast");
  }
  return Broadcast(batch, std::span(all).first(count));
}

std::vector<Target>& Targets() {
  static std::vector<Target> targets;
  return targets;
}

std::optional<Array> Call::Result(int position) const {
  const uint64_t wanted = Attribute("wanted");  // bit i: result i is present
  Require(std::popcount(wanted) == result_count(), "`wanted` must have one bit set per result");
  if (!(wanted >> position & 1)) return std::nullopt;
  return PresentResult(std::popcount(wanted & ((uint64_t{1} << position) - 1)));
}

}  // namespace numr
