#include "cpu/call.h"

#include <algorithm>
#include <bit>
#include <new>
#include <numeric>
#include <stdexcept>
#include <string>

#include "cpu/memory.h"
#include "xla/ffi/api/ffi.h"

namespace numr {
namespace {

namespace ffi = xla::ffi;

DType Describe(ffi::DataType type) {
  using enum ffi::DataType;
  const int bytes = ffi::ByteWidth(type);
  switch (type) {
    case PRED:
    case U8:
    case U16:
    case U32:
    case U64:
      return {DType::kUnsigned, bytes};
    case S8:
    case S16:
    case S32:
    case S64:
      return {DType::kSigned, bytes};
    case F8E4M3FN:
      return {DType::kFloat, bytes, 0x7e, 3};  // it has no infinity
    case F8E5M2:
      return {DType::kFloat, bytes, 0x7c, 2};
    case F16:
      return {DType::kFloat, bytes, 0x7c00, 10};
    case BF16:
      return {DType::kFloat, bytes, 0x7f80, 7};
    case F32:
      return kFloatDType<float>;
    case F64:
      return kFloatDType<double>;
    default:
      throw std::invalid_argument("there is no kernel for this dtype");
  }
}

Array Describe(const ffi::AnyBuffer& buffer) {
  return {Describe(buffer.element_type()),
          Dims(buffer.dimensions().begin(), buffer.dimensions().size()),
          static_cast<std::byte*>(buffer.untyped_data())};
}

class XlaCall final : public Call, private Pool {
 public:
  XlaCall(ffi::ThreadPool& pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
          ffi::Dictionary attributes)
      : pool_(pool),
        workers_(this, pool.num_threads()),
        operands_(operands),
        results_(results),
        attributes_(attributes),
        wanted_(Attribute("wanted")) {
    Require(std::popcount(wanted_) == static_cast<int>(results.size()),
            "`wanted` must have one bit set per result");
  }

  int operand_count() const override { return operands_.size(); }

  Array Operand(int position) const override {
    const auto buffer = operands_.get<ffi::AnyBuffer>(position);
    Require(buffer.has_value(), "an operand is missing");
    return Describe(*buffer);
  }

  std::optional<Array> Result(int position) const override {
    if (!(wanted_ >> position & 1)) return std::nullopt;
    const int slot = std::popcount(wanted_ & ((uint64_t{1} << position) - 1));
    auto buffer = results_.get<ffi::AnyBuffer>(slot).value();
    AdviseHugePages(buffer->untyped_data(), buffer->size_bytes());
    return Describe(*buffer);
  }

  int64_t Attribute(std::string_view name) const override {
    const auto value = attributes_.get<int64_t>(name);
    if (!value) throw std::invalid_argument("no int64 attribute `" + std::string(name) + "`");
    return *value;
  }

  Dims Attributes(std::string_view name) const override {
    const auto values = attributes_.get<ffi::Span<const int64_t>>(name);
    if (!values)
      throw std::invalid_argument("no int64 array attribute `" + std::string(name) + "`");
    return {values->begin(), values->size()};
  }

  Workers workers() const override { return workers_; }

 private:
  void Schedule(std::function<void()> job) override { pool_.Schedule(std::move(job)); }

  ffi::ThreadPool& pool_;
  Workers workers_;
  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary attributes_;
  uint64_t wanted_;  // bit i: result i is present
};

}  // namespace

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

void* Dispatch(void* frame, void (*handler)(const Call&)) {
  // All targets share one binding. It runs on this thread, before any other call can.
  static thread_local void (*current)(const Call&);
  static const auto* binding =
      ffi::Ffi::Bind()
          .Ctx<ffi::ThreadPool>()
          .RemainingArgs()
          .RemainingRets()
          .Attrs()
          .To([](ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                 ffi::Dictionary attributes) {
            const auto fail = [](ffi::ErrorCode code, const char* cause) {
              return ffi::Error(code, std::string("numr_jax: ") + cause);
            };
            try {
              current(XlaCall(pool, operands, results, attributes));
              return ffi::Error::Success();
            } catch (const std::bad_alloc&) {
              return fail(ffi::ErrorCode::kResourceExhausted, "out of memory for scratch space");
            } catch (const std::invalid_argument& error) {
              return fail(ffi::ErrorCode::kInvalidArgument, error.what());
            } catch (const std::exception& error) {
              return fail(ffi::ErrorCode::kInternal, error.what());
            }
          })
          .release();
  current = handler;
  return binding->Call(static_cast<XLA_FFI_CallFrame*>(frame));
}

}  // namespace numr
