#include "cuda/sort/sort.cuh"

namespace numr {

void SortWithLabels(const SortProblem& problem, const int32_t* labels, const Workers& workers) {
  if (problem.output_shape().size() == 0) return;
  problem.shape.length <= kLongestNetworkRow ? NetworkSort(problem, labels, workers)
                                             : RadixSort(problem, labels, {}, workers);
}

void Sort(const SortProblem& problem, const Workers& workers) {
  SortWithLabels(problem, nullptr, workers);
}

void SortIf(Condition needed, const SortProblem& problem, const Workers& workers) {
  needed.flag ? RadixSort(problem, nullptr, needed, workers) : Sort(problem, workers);
}

}  // namespace numr
