// Consecutive queries that share a table form one run, so a table that a whole batch shares is
// prepared once. table_search.cc has the algorithms.
#include <bit>

#include "cpu/search/search.h"
#include "cpu/search/table_search.h"

namespace numr {

void SearchSorted(const SearchProblem& problem, const Broadcast& batch, Workers workers) {
  if (batch.size() == 0) return;
  const int64_t run = batch.Run(1);
  const int64_t cycles = run * (4 + std::bit_width(uint64_t(problem.sorted_length)) / 2) + 100;
  VisitWidth(problem.dtype.bytes, [&]<typename Bits>() {
    using Int = Signed<Bits>;
    const auto body = [&](TableSearch<Int>& search, int64_t i, Workers within) {
      const auto [table, query, sorter] = batch.Items(i * run);
      search.Prepare({problem.dtype, problem.table.as<Int>() + table * problem.table_length,
                      problem.sorted_length, problem.sorter + sorter * problem.sorted_length,
                      problem.table_length},
                     run, within);
      search.Search(problem.queries.as<Int>() + query, run, problem.right,
                    problem.positions + i * run, within);
    };
    ParallelRows<TableSearch<Int>>(workers, batch.size() / run, cycles, body);
  });
}

}  // namespace numr
