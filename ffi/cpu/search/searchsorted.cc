// Consecutive queries that share a table form one run, so a table that a whole batch shares is
// prepared once. Very short runs are searched many at a time. table_search.cc has the algorithms.
#include "common/search_problems.h"
#include "common/shapes.h"
#include "cpu/parallel.h"
#include "cpu/search/table_search.h"

namespace numr {
namespace {

template <typename Int>
void SearchAs(const SearchProblem& problem, const Broadcast& batch, Workers workers) {
  const int64_t run = batch.Run(1), runs = batch.size() / run;
  const int64_t cycles = TableSearch<Int>::Cycles(problem.sorted_length, run);
  const Int* const queries = problem.queries.as<Int>();
  const auto table_at = [&](int64_t table, int64_t sorter) -> Table<Int> {
    return {problem.dtype, problem.table.as<Int>() + table * problem.table_length,
            problem.sorted_length, problem.sorter + sorter * problem.sorted_length,
            problem.table_length};
  };
  if (runs == 1 || !TableSearch<Int>::SuitsSearchTables(problem.sorted_length, run)) {
    return ParallelRows<TableSearch<Int>>(
        workers, runs, cycles, [&](auto& search, int64_t i, Workers within) {
          const auto [table, query, sorter] = batch.Items(i * run);
          search.Prepare(table_at(table, sorter), run, within);
          search.Search(queries + query, run, problem.right, problem.positions + i * run, within);
        });
  }
  const int64_t group = kQueryBlock / run;
  ParallelRows<TableSearch<Int>>(
      workers, CeilDiv(runs, group), group * cycles, [&](auto& search, int64_t g, Workers) {
        Int block[kQueryBlock];
        TableOffsets offsets[kQueryBlock];
        int64_t count = 0;
        for (int64_t i = g * group; i < std::min((g + 1) * group, runs); ++i) {
          const auto [table, query, sorter] = batch.Items(i * run);
          for (int64_t j = 0; j < run; ++j, ++count) {
            block[count] = queries[query + j];
            offsets[count] = {table * problem.table_length, sorter * problem.sorted_length};
          }
        }
        search.SearchTables(table_at(0, 0), offsets, block, count, problem.right,
                            problem.positions + g * group * run);
      });
}

}  // namespace

void SearchSorted(const SearchProblem& problem, const Broadcast& batch, const Workers& workers) {
  if (batch.size() == 0) return;
  VisitWidth(problem.dtype.bytes,
             [&]<typename Bits>() { SearchAs<Signed<Bits>>(problem, batch, workers); });
}

}  // namespace numr
