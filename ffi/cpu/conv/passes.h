// The algorithms that conv.cc chooses among. None of them sees an empty output, and only
// StripForward sees input dilation.
#pragma once

#include "cpu/conv/conv.h"
#include "cpu/conv/plan.h"

namespace numr {

template <typename T>
void DenseForward(const ConvProblem& problem, Lanes lanes, Workers workers);
template <typename T>
void DotProductForward(const ConvProblem& problem, Workers workers);
template <typename T>
void DepthwiseForward(const ConvProblem& problem, Lanes lanes, Workers workers);
template <typename T>
void DenseWeightGradient(const ConvProblem& problem, Lanes lanes, Workers workers);

// These return false where a weight or a result is not finite, and another algorithm must run.
template <typename T>
bool DepthwiseWeightGradient(const ConvProblem& problem, Lanes lanes, Workers workers);
template <typename T>
bool StripForward(const ConvProblem& problem, Workers workers);
template <typename T>
bool StripWeightGradient(const ConvProblem& problem, Workers workers);

// For the windows of winograd_tiles.h. They return false if a result is not finite: the
// transforms spread such values over whole tiles, so the direct algorithm must then run instead.
// The gradient does so too if it lost digits to cancellation.
template <typename T>
bool WinogradForward(const ConvProblem& problem, Workers workers);
template <typename T>
bool WinogradWeightGradient(const ConvProblem& problem, Workers workers);

}  // namespace numr
