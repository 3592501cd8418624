#pragma once

namespace numr {

// What a kernel runs on. Each back end defines it: XLA's threads on the CPU, and a stream with its
// workspace on a GPU. Each also defines the entry points that the *_problem.h headers declare.
class Workers;

}  // namespace numr
