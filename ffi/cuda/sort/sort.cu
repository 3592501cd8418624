#include "cuda/sort/sort.cuh"

namespace numr {

void SortWithLabels(const SortProblem& problem, const int32_t* labels, Condition needed,
                    const Workers& workers) {
  if (problem.output_shape().size() == 0) return;
  problem.shape.length <= kLongestNetworkRow ? NetworkSort(problem, labels, workers)
                                             : RadixSort(problem, labels, needed, workers);
}

void Sort(const SortProblem& problem, const Workers& workers) {
  SortWithLabels(problem, nullptr, {}, workers);
}

}  // namespace numr
