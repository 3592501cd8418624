// Reduces every pass to plain convolutions, and chooses an algorithm for each. Input dilation
// splits into phases that have none.
#include "cpu/conv/conv.h"

#include <variant>

#include "cpu/conv/passes.h"
#include "cpu/simd.h"

namespace numr {
namespace {

// Makes rows as long as possible, since vectors of pixels and copies run along them.
ConvProblem WithLongRows(ConvProblem p) {
  ConvGeometry& g = p.geometry;
  const auto pointwise = [](const SpatialAxis& a) {
    return a.taps == 1 && a.stride == 1 && a.padding == 0 && a.input == a.output;
  };
  const auto adjoining = [&](const View& view) {
    return view.strides[kRow] == g.columns.input * view.strides[kColumn];
  };
  if (pointwise(g.rows) && pointwise(g.columns) && adjoining(p.x) && adjoining(p.y)) {
    g.columns.input = g.columns.output *= g.rows.output;
    g.rows.input = g.rows.output = 1;
  } else if (g.columns.output == 1 && g.columns.input == 1) {
    std::swap(g.rows, g.columns);
    for (View* view : {&p.x, &p.w, &p.y}) std::swap(view->strides[kRow], view->strides[kColumn]);
  }
  return p;
}

// Calls visit(phase) for each phase.
template <typename Visit>
void ForEachPhase(const ConvProblem& problem, Visit visit) {
  const ConvGeometry& g = problem.geometry;
  if (Volume(g.output()) == 0) return;
  const int64_t row_phases = Phase::Count(g.rows), column_phases = Phase::Count(g.columns);
  for (int64_t i = 0; i < std::min(row_phases, g.rows.output); ++i) {
    for (int64_t j = 0; j < std::min(column_phases, g.columns.output); ++j) {
      const Phase rows(g.rows, i), columns(g.columns, j);
      ConvProblem phase = problem;
      phase.geometry.rows = rows.axis, phase.geometry.columns = columns.axis;
      phase.w = problem.w.Every(kRow, rows.first_weight, rows.weight_step)
                    .Every(kColumn, columns.first_weight, columns.weight_step);
      phase.y = problem.y.Every(kRow, i, row_phases).Every(kColumn, j, column_phases);
      phase.y.gaps_are_idle = problem.y.strides[kColumn] == 1 && column_phases == 2;
      visit(WithLongRows(phase));
    }
  }
}

bool HasTerms(const ConvGeometry& g) {
  return Volume(g.weights()) && Volume(g.input()) && Volume(g.output());
}

template <typename T>
bool ForwardByStrips(const ConvProblem& problem, Workers workers) {
  if (!HasTerms(problem.geometry) || !SuitsStrips(problem, kLanes<T>, false)) return false;
  if constexpr (kHasBFloat16Strips) {
    if (SuitsBFloat16Strips(problem)) return StripForward<BFloat16>(problem, workers);
  }
  return StripForward<T>(problem, workers);
}

bool SlideInBFloat16(ConvProblem p, Workers workers) {
  if (!SuitsBFloat16Slides(p)) return false;
  const Lanes lanes = ChooseLanes(p, kLanes<BFloat16>, false);
  if (!Slides(p.geometry, lanes)) return false;
  // The bias was widened from the output's dtype, so narrowing it is exact.
  std::vector<BFloat16> bias(p.bias ? p.geometry.groups * p.geometry.out_channels : 0);
  const View narrow = View::Of(bias.data(), {1});
  Copy({const_cast<std::byte*>(p.bias), kFloatDType<float>, {1}}, narrow,
       {std::ssize(bias), 1, 1, 1, 1});
  if (p.bias) p.bias = narrow.data;
  DepthwiseForward<BFloat16>(p, lanes, workers);
  return true;
}

template <typename T>
void Forward(const ConvProblem& problem, Workers workers) {
  workers = workers.For(ConvCycles(problem.geometry));
  if (ForwardByStrips<T>(problem, workers)) return;
  ForEachPhase(problem, [&](const ConvProblem& phase) {
    const ConvGeometry& g = phase.geometry;
    const Workers team = workers.For(ConvCycles(g));
    if (!HasTerms(g)) {
      const View bias{const_cast<std::byte*>(phase.bias), kFloatDType<T>, {0, g.out_channels, 1}};
      phase.bias ? Copy(bias, phase.y, g.output()) : FillWithZeros(phase.y, g.output());
    } else if (SuitsDotProducts(phase, kLanes<T>)) {
      DotProductForward<T>(phase, team);
    } else if (!SuitsWinograd(phase, kLanes<T>, false) || !WinogradForward<T>(phase, team)) {
      if (SlideInBFloat16(phase, team)) return;
      const Lanes lanes = ChooseLanes(phase, kLanes<T>, false);
      Slides(g, lanes) ? DepthwiseForward<T>(phase, lanes, team)
                       : DenseForward<T>(phase, lanes, team);
    }
  });
}

template <typename T>
void WeightGradient(const ConvProblem& problem, Workers workers) {
  const ConvGeometry& g = problem.geometry;
  // Otherwise the one phase writes every weight.
  if (!HasTerms(g) || g.rows.input_dilation * g.columns.input_dilation > 1) {
    FillWithZeros(problem.w, g.weights());
  }
  ForEachPhase(problem, [&](const ConvProblem& phase) {
    const Workers team = workers.For(ConvCycles(phase.geometry));
    if (!HasTerms(phase.geometry)) return;
    if (SuitsWinograd(phase, kLanes<T>, true) && WinogradWeightGradient<T>(phase, team)) return;
    if (SuitsStrips(phase, kLanes<T>, true) && StripWeightGradient<T>(phase, team)) return;
    const Lanes lanes = ChooseLanes(phase, kLanes<T>, true);
    if (Slides(phase.geometry, lanes) && DepthwiseWeightGradient<T>(phase, lanes, team)) return;
    DenseWeightGradient<T>(phase, lanes == Lanes::kGroups ? Lanes::kPixels : lanes, team);
  });
}

}  // namespace

void Conv(const ConvProblem& problem, const Broadcast& batch, const Workers& workers) {
  if (batch.size() == 0) return;
  ConvGeometry g = problem.geometry;
  g.images = batch.Run(0);  // those that share their weights
  const auto body = [&](std::monostate, int64_t run, Workers within) {
    const ConvProblem part = problem.OfRun(batch, run);
    (part.y.dtype.bytes == 8 ? Forward<double> : Forward<float>)(part, within);
  };
  ParallelRows<std::monostate>(workers, batch.size() / g.images, ConvCycles(g), body);
}

void ConvWeightGradient(const ConvProblem& problem, const Broadcast& batch,
                        const Workers& workers) {
  const auto body = [&](std::monostate, int64_t item, Workers within) {
    const ConvProblem part = problem.OfItem(batch, item);
    (part.y.dtype.bytes == 8 ? WeightGradient<double> : WeightGradient<float>)(part, within);
  };
  ParallelRows<std::monostate>(workers, batch.size(), ConvCycles(problem.geometry), body);
}

}  // namespace numr
