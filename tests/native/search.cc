#include <map>

#include "checks.h"
#include "common/search_problems.h"

namespace numr {
namespace {

using Indices = std::vector<int32_t>;

template <typename T>
void CheckSearchSorted(int64_t length, int64_t count, const Workers& workers) {
  std::vector<T> table = Random<T>(length, -length, length),
                 queries = Random<T>(count, -length, length);
  std::ranges::sort(table);
  Indices positions(count), expected;
  for (const T query : queries)
    expected.push_back(std::ranges::upper_bound(table, query) - table.begin());
  SearchSorted({DTypeFor<T>(),
                true,
                Elements(table),
                Elements(queries),
                {},
                length,
                length,
                Elements(positions)},
               BatchOf({count}, {{1}, {count}, {1}}), workers);
  Expect(positions == expected, "searchsorted", {sizeof(T), length, count});
}

template <typename T>
void CheckUnique(int64_t length, int64_t magnitude, const Workers& workers) {
  std::vector<T> input = Random<T>(length, -magnitude, magnitude);
  std::map<T, int32_t> tally;
  for (const T value : input) ++tally[value];
  const int64_t size = tally.size();
  std::vector<T> values(size);
  Indices inverse(length), counts(size);
  Unique({DTypeFor<T>(),
          true,
          true,
          1,
          length,
          size,
          Elements(input),
          Elements(values),
          {},
          Elements(inverse),
          Elements(counts),
          {}},
         workers);
  bool right = std::ranges::is_sorted(values);
  for (int64_t i = 0; i < size; ++i) right &= tally[values[i]] == counts[i];
  for (int64_t i = 0; i < length; ++i) right &= values.at(inverse[i]) == input[i];
  Expect(right, "unique", {sizeof(T), length, magnitude});
}

template <typename T>
void CheckNonzero(int32_t rows, int32_t columns, const Workers& workers) {
  const int64_t length = rows * columns;
  std::vector<T> input = Random<T>(length, 0, 1);
  Indices flat, expected, per_row(rows), per_column(columns), extents = {rows, columns}, fills(2);
  for (int32_t i = 0; i < length; ++i) {
    if (input[i] == 0) continue;
    flat.push_back(i), expected.push_back(i / columns), expected.push_back(i % columns);
    ++per_row[i / columns], ++per_column[i % columns];
  }
  const int64_t size = flat.size();
  Indices found(2 * size);
  const Output axes[] = {Elements(found), Elements(found) + 1};
  Nonzero({DTypeFor<T>(),
           true,
           length,
           size,
           Elements(input),
           Elements(extents),
           Elements(fills),
           {axes, 2},
           {}},
          Broadcast(1), workers);
  Expect(found == expected, "nonzero", {sizeof(T), rows, columns});

  std::ranges::fill(found, 0);
  UnravelIndex(DTypeFor<int32_t>(), Elements(flat), Elements(extents), {axes, 2}, Broadcast(size),
               workers);
  Expect(found == expected, "unravel_index", {rows, columns});

  for (const auto& [shape, totals] :
       {std::pair(AxisShape{rows, columns, 1}, per_row), {{1, rows, columns}, per_column}}) {
    Indices counts(totals.size());
    CountNonzero(DTypeFor<T>(), shape, Elements(input), Elements(counts), workers);
    Expect(counts == totals, "count_nonzero", {sizeof(T), rows, columns, shape.inner});
  }
}

void CheckBincount(int64_t length, int64_t bins, const Workers& workers) {
  Indices ids = Random<int32_t>(length, 0, bins - 1);
  std::vector<float> weights = Random<float>(length, -9, 9), totals(bins), expected(bins);
  for (int64_t i = 0; i < length; ++i) expected[ids[i]] += weights[i];
  Bincount({DTypeFor<int32_t>(), DTypeFor<float>(), length, bins, Elements(ids), Elements(weights),
            Elements(totals)},
           Broadcast(1), workers);
  Expect(totals == expected, "bincount", {length, bins});
}

template <typename T>
void CheckWhere(int64_t rows, int64_t columns, const Workers& workers) {
  auto condition = Random<uint8_t>(rows * columns, 0, 1);
  std::vector<T> x = Random<T>(rows, 0, 99), y = Random<T>(columns, -99, 0), out(rows * columns),
                 expected;
  for (int64_t i = 0; i < rows * columns; ++i)
    expected.push_back(condition[i] ? x[i / columns] : y[i % columns]);
  Where(DTypeFor<uint8_t>(), Elements(condition), Elements(x), Elements(y), Elements(out),
        BatchOf({rows, columns}, {{rows, columns}, {rows, 1}, {1, columns}}), workers);
  Expect(out == expected, "where", {sizeof(T), rows, columns});
}

template <typename T>
void CheckAs(const Workers& workers) {
  for (const int64_t size : {13, 700, 200'000}) {
    CheckSearchSorted<T>(size, 150'001, workers);
    CheckUnique<T>(150'001, size * size, workers);
  }
  for (const int32_t columns : {3, 70, 5001}) {
    CheckNonzero<T>(500'000 / columns, columns, workers);
    CheckWhere<T>(500'000 / columns, columns, workers);
  }
}

}  // namespace

void CheckSearching(const Workers& workers) {
  CheckAs<int8_t>(workers), CheckAs<float>(workers), CheckAs<int64_t>(workers);
  for (const int64_t bins : {3, 50'000, 400'000}) CheckBincount(300'001, bins, workers);
}

}  // namespace numr
