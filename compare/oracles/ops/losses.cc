// Softmax, and the losses.

#include "compare/oracles/ops/indexing.h"
#include "compare/oracles/ops/rules.h"

namespace qparity::referee {
namespace {

// Calls visit(indices) for each run of elements along `axis`, in row-major order.
template <typename Visit>
void ForEachRow(const Shape& shape, int64_t axis, Visit visit) {
  const AroundAxis around(shape, axis);
  Sources row(around.size);
  for (int64_t o = 0; o < around.outer; ++o) {
    for (int64_t j = 0; j < around.inner; ++j) {
      for (int64_t i = 0; i < around.size; ++i) row[i] = around.Index(o, i, j);
      visit(row);
    }
  }
}

// exp(x - max) over one row, and its sum.
struct Exponentials {
  Exponentials(const Array& x, const Sources& row) : max(x[row[0]]) {
    for (const int64_t at : row) max = std::max(max, x[at]);
    Sum total;
    for (const int64_t at : row) total.Add(terms.emplace_back(Exp(Bounded(x[at]) - max)));
    sum = total.Total();
  }

  Bounded Probability(size_t i) const { return terms[i] / sum; }
  Bounded LogSum() const { return max + Log(sum); }

  double max;
  std::vector<Bounded> terms;
  Bounded sum;
};

}  // namespace

Rule RuleFor(const ops::Softmax& op, const Call& call) {
  const Array& x = call.x();
  return {[&] {
            Expected y(x.shape);
            ForEachRow(x.shape, op.axis, [&](const Sources& row) {
              const Exponentials e(x, row);
              for (size_t i = 0; i < row.size(); ++i) Store(y, row[i], e.Probability(i));
            });
            return y;
          },
          [&](const Array& dy, int /*port*/) {
            Expected dx(x.shape);
            ForEachRow(x.shape, op.axis, [&](const Sources& row) {
              const Exponentials e(x, row);
              Sum weighted;
              for (size_t i = 0; i < row.size(); ++i) weighted.Add(e.Probability(i) * dy[row[i]]);
              const Bounded average = weighted.Total();
              for (size_t i = 0; i < row.size(); ++i) {
                // Multiplied out, which has the larger error where the two terms cancel.
                const Bounded y = e.Probability(i);
                Store(dx, row[i], y * dy[row[i]] - y * average);
              }
            });
            return dx;
          }};
}

Rule RuleFor(const ops::CrossEntropy& /*op*/, const Call& call) {
  const Array& x = call.x();
  const Array& labels = call.inputs[1];
  const auto target = [&](const Sources& row) {
    return row[static_cast<size_t>(labels[row[0] / std::ssize(row)])];
  };
  return {[&, target] {
            Sum loss;
            ForEachRow(x.shape, -1, [&](const Sources& row) {
              const Exponentials e(x, row);
              const Bounded score = x[target(row)];
              // Programs compute log-sum-exp with or without the maximum added back.
              loss.Add(Either(e.LogSum() - score, Log(e.sum) - (score - e.max)));
            });
            return Tabulate({}, [&](int64_t /*i*/) { return loss.Mean(); });
          },
          [&, target](const Array& dy, int /*port*/) {
            Expected dx(x.shape);
            const Bounded share = Bounded(dy[0]) / static_cast<double>(labels.size());
            ForEachRow(x.shape, -1, [&](const Sources& row) {
              const Exponentials e(x, row);
              const Bounded log_sum = e.LogSum();
              const int64_t label = target(row);
              for (size_t i = 0; i < row.size(); ++i) {
                const Bounded p = Either(e.Probability(i), Exp(x[row[i]] - log_sum));
                Store(dx, row[i], row[i] == label ? p * share - share : p * share);
              }
            });
            return dx;
          }};
}

Rule RuleFor(const ops::MeanSquaredError& /*op*/, const Call& call) {
  const Array& a = call.inputs[0];
  const Array& b = call.inputs[1];
  return {[&] {
            Sum loss;
            for (int64_t i = 0; i < a.size(); ++i) {
              const Bounded difference = Bounded(a[i]) - b[i];
              loss.Add(difference * difference);
            }
            return Tabulate({}, [&](int64_t /*i*/) { return loss.Mean(); });
          },
          [&](const Array& dy, int port) {
            const Bounded share =
                Bounded(dy[0]) * (port == 0 ? 2 : -2) / static_cast<double>(a.size());
            return Tabulate(a.shape, [&](int64_t i) { return (Bounded(a[i]) - b[i]) * share; });
          }};
}

}  // namespace qparity::referee
