// What the back ends share in turning an XLA call frame into a Call.
#pragma once

#include <new>
#include <stdexcept>
#include <string>

#include "handlers/call.h"
#include "xla/ffi/api/ffi.h"

namespace numr {

namespace ffi = xla::ffi;

DType DTypeOf(ffi::DataType type);

inline Array Describe(const ffi::AnyBuffer& buffer) {
  return {DTypeOf(buffer.element_type()),
          Dims(buffer.dimensions().begin(), buffer.dimensions().size()),
          static_cast<std::byte*>(buffer.untyped_data())};
}

class XlaCall : public Call {
 public:
  XlaCall(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
      : operands_(operands), results_(results), attributes_(attributes) {}

  int operand_count() const override { return operands_.size(); }

  Array Operand(int position) const override {
    const auto buffer = operands_.get<ffi::AnyBuffer>(position);
    Require(buffer.has_value(), "an operand is missing");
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

 protected:
  int result_count() const override { return results_.size(); }

  Array PresentResult(int slot) const override {
    auto buffer = results_.get<ffi::AnyBuffer>(slot);
    Require(buffer.has_value(), "a result is missing");
    return Describe(**buffer);
  }

 private:
  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary attributes_;
};

// Runs `handler` on a `BackendCall`, which is made from XLA's `Context` and XlaCall's arguments.
template <typename BackendCall, typename Context, ffi::Traits... kTraits>
void* DispatchAs(void* frame, Handler handler) {
  // All targets share one binding. It runs on this thread, before any other call can.
  static thread_local Handler current;
  const auto run = [](auto context, ffi::RemainingArgs operands, ffi::RemainingRets results,
                      ffi::Dictionary attributes) {
    const auto fail = [](ffi::ErrorCode code, const char* cause) {
      return ffi::Error(code, std::string("numr_jax: ") + cause);
    };
    try {
      current(BackendCall(context, operands, results, attributes));
      return ffi::Error::Success();
    } catch (const std::bad_alloc&) {
      return fail(ffi::ErrorCode::kResourceExhausted, "out of memory for scratch space");
    } catch (const std::invalid_argument& error) {
      return fail(ffi::ErrorCode::kInvalidArgument, error.what());
    } catch (const std::exception& error) {
      return fail(ffi::ErrorCode::kInternal, error.what());
    }
  };
  static const auto* binding = ffi::Ffi::Bind()
                                   .Ctx<Context>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(run, {kTraits...})
                                   .release();
  current = handler;
  return binding->Call(static_cast<XLA_FFI_CallFrame*>(frame));
}

}  // namespace numr
