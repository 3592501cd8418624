// The boundary between XLA and the kernels. Every FFI target has the same signature and receives a
// Call, through which its handler reads and checks operands, results and attributes.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "common/broadcast.h"
#include "common/dtype.h"
#include "common/shapes.h"
#include "common/workers.h"

namespace numr {

// Throws std::invalid_argument, which reaches Python as an error of the call.
void Require(bool condition, const char* message);

int64_t Product(Dims dims);

// From NumPy's name for it.
DType DTypeNamed(std::string_view name);

struct Array {
  DType dtype;
  Dims dims;
  std::byte* data;

  int64_t size() const { return Product(dims); }
  Output elements() const { return {data, dtype.bytes}; }
  bool holds_indices() const { return !dtype.is_float() && dtype.bytes >= 4; }

  // The array seen from the axis that `trailing` others follow.
  AxisShape Rows(int64_t trailing = 0) const;
};

// An array and the number of its core axes, which follow its batch axes.
struct Batched {
  const Array& array;
  int core_rank;

  Dims batch() const;
};

class Call {
 public:
  virtual int operand_count() const = 0;

  virtual Array Operand(int position) const = 0;

  virtual int64_t Attribute(std::string_view name) const = 0;
  virtual Dims Attributes(std::string_view name) const = 0;
  virtual const Workers& workers() const = 0;

  // Nothing if the caller does not want that result.
  std::optional<Array> Result(int position) const;

  Array OnlyResult() const;
  // Checks that the operands' batch axes broadcast to the result's.
  Broadcast BatchOf(Batched result, std::initializer_list<Batched> operands) const;

 protected:
  ~Call() = default;

  virtual int result_count() const = 0;
  virtual Array PresentResult(int slot) const = 0;
};

using Handler = void (*)(const Call&);

struct Target {
  const char* name;
  Handler handler;
  void* entry;  // an XLA_FFI_Handler
};

std::vector<Target>& Targets();

// Decodes an XLA_FFI_CallFrame, runs `handler`, and returns an XLA_FFI_Error or null. Each back end
// defines it.
void* Dispatch(void* frame, Handler handler);

// A static instance adds `kHandler` to Targets().
template <Handler kHandler>
struct Registration {
  explicit Registration(const char* name) {
    constexpr auto entry = +[](void* frame) { return Dispatch(frame, kHandler); };
    Targets().push_back({name, kHandler, reinterpret_cast<void*>(entry)});
  }
};

}  // namespace numr
