#include "compare/oracles/ops/indexing.h"
#include "compare/oracles/ops/rules.h"

namespace qparity::referee {
namespace {

// Calls visit(input index, output index, divisor) for each pixel of each window.
template <typename Visit>
void ForEachPixel(const ops::AvgPool2d& op, const Call& call, Visit visit) {
  const Windows windows(call.x().shape, call.output, op.kernel, PoolStride(op), op.padding);
  for (int64_t window = 0; window < windows.count(); ++window) {
    Sources pixels;
    for (int64_t tap = 0; tap < windows.taps(); ++tap) pixels.push_back(windows.Pixel(window, tap));
    std::erase(pixels, Windows::kPadding);
    const auto divisor =
        static_cast<double>(op.count_padding ? windows.taps() : std::ssize(pixels));
    for (int64_t plane = 0; plane < call.output[0] * call.output[1]; ++plane) {
      for (const int64_t pixel : pixels) {
        visit(plane * windows.pixels() + pixel, plane * windows.count() + window, divisor);
      }
    }
  }
}

}  // namespace

Rule RuleFor(const ops::MaxPool2d& op, const Call& call) {
  const Array& x = call.x();
  return {[&] { return Gather(x, FindWinners(op, x, call.output).sources, call.output); },
          [&](const Array& dy, int /*port*/) {
            return SumInto(x.shape, FindWinners(op, x, call.output).sources,
                           [&](int64_t i) { return dy[i]; });
          }};
}

Rule RuleFor(const ops::AvgPool2d& op, const Call& call) {
  const Array& x = call.x();
  return {[&] {
            std::vector<Sum> y(ElementCount(call.output));
            ForEachPixel(op, call, [&](int64_t in, int64_t out, double divisor) {
              y[out].Add(Bounded(x[in]) / divisor);
            });
            return Totals(call.output, y);
          },
          [&](const Array& dy, int /*port*/) {
            std::vector<Sum> dx(x.size());
            ForEachPixel(op, call, [&](int64_t in, int64_t out, double divisor) {
              dx[in].Add(Bounded(dy[out]) / divisor);
            });
            return Totals(x.shape, dx);
          }};
}

Rule RuleFor(const ops::GlobalAvgPool& /*op*/, const Call& call) {
  const Array& x = call.x();
  const int64_t pixels = x.shape[2] * x.shape[3];
  return {[&, pixels] {
            return Tabulate(call.output, [&](int64_t plane) {
              Sum sum;
              for (int64_t i = 0; i < pixels; ++i) sum.Add(x[plane * pixels + i]);
              return sum.Mean();
            });
          },
          [&, pixels](const Array& dy, int /*port*/) {
            return Tabulate(x.shape, [&](int64_t i) {
              return Bounded(dy[i / pixels]) / static_cast<double>(pixels);
            });
          }};
}

}  // namespace qparity::referee
