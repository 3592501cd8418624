#pragma once

#include "cuda/workers.h"

namespace numr {

// Copies an array of `shape` such that its last two axes change places.
void Transpose(AxisShape shape, Input input, Output output, const Workers& workers);

}  // namespace numr
