// A quantizer's forward or backward pass beside a memcpy of the same tensor.
#include <chrono>
#include <cstring>
#include <vector>

#include "benchmark/benchmark.h"
#include "qparity/core.h"
#include "qparity/quantizer.h"

namespace qparity {
namespace {

enum class Pass { kForward, kBackward };

template <typename Work>
double Seconds(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  benchmark::ClobberMemory();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// The two take turns, so that whatever else loads the machine slows both alike.
void Quantize(benchmark::State& state, const QuantizerSpec& spec, Pass pass) {
  Tensor x({state.range(0), state.range(0)});
  const RandomStream random(0, "x");
  for (int64_t i = 0; i < x.size(); ++i) x[i] = random.Normal(i);
  const Tensor dy(x.shape(), 1);
  Tensor y(x.shape());

  const QuantizerPtr quantizer = MakeQuantizer(spec).value();
  QuantizerState start = quantizer->InitialState(x.shape()).value();
  QuantizerState next = start;
  std::vector<ConstView> before, after;
  std::vector<View> updated;
  for (NamedTensor& buffer : start.buffers) before.push_back(buffer.value.view());
  for (NamedTensor& buffer : next.buffers) updated.push_back(buffer.value.view());
  after.assign(updated.begin(), updated.end());
  const QuantizerCall observed = {.x = x.view(), .buffers = after};
  const auto forward = [&] {
    quantizer->Observe({.x = x.view(), .buffers = before}, updated);
    quantizer->Apply(observed, y.view());
  };
  const auto backward = [&] { quantizer->InputGradient(observed, dy.view(), {y.view()}); };
  forward();

  double copying = 0, quantizing = 0;
  for ([[maybe_unused]] auto iteration : state) {
    copying += Seconds([&] { std::memcpy(y.data(), x.data(), x.size() * sizeof(float)); });
    const double seconds = pass == Pass::kForward ? Seconds(forward) : Seconds(backward);
    state.SetIterationTime(seconds);
    quantizing += seconds;
  }
  state.SetItemsProcessed(state.iterations() * x.size());
  state.counters["times_memcpy"] = quantizing / copying;
}

// The argument is the side of a square: 256K floats, or 16M.
void InCache(benchmark::internal::Benchmark* bench) { bench->Arg(512)->UseManualTime(); }
void AlsoInMemory(benchmark::internal::Benchmark* bench) { bench->Apply(InCache)->Arg(4096); }

QuantizerSpec Paddle() { return {"paddle.moving_average_abs_max"}; }
QuantizerSpec Fused() { return {"torch.fused"}; }
QuantizerSpec PerChannel() {
  return {"torch.fused",
          {{"per_channel", true}, {"signed", true}, {"scheme", std::string("symmetric")}}};
}
QuantizerSpec PerGroup() { return {"torchao.per_group"}; }
QuantizerSpec LowBit(const char* kind, const char* setting, const char* keyword) {
  return {kind, {{setting, std::string(keyword)}}};
}
QuantizerSpec Int4WithZeroPoint() {
  return {"int4",
          {{"zero_point", std::string("float")},
           {"arithmetic", std::string("divide")},
           {"min_amax", 1e-6},
           {"min_scale", 0.0}}};
}

BENCHMARK_CAPTURE(Quantize, paddle_forward, Paddle(), Pass::kForward)->Apply(AlsoInMemory);
BENCHMARK_CAPTURE(Quantize, fused_forward, Fused(), Pass::kForward)->Apply(AlsoInMemory);
BENCHMARK_CAPTURE(Quantize, fused_backward, Fused(), Pass::kBackward)->Apply(InCache);
BENCHMARK_CAPTURE(Quantize, per_channel_forward, PerChannel(), Pass::kForward)->Apply(InCache);
BENCHMARK_CAPTURE(Quantize, per_channel_backward, PerChannel(), Pass::kBackward)->Apply(InCache);
BENCHMARK_CAPTURE(Quantize, per_group_forward, PerGroup(), Pass::kForward)->Apply(AlsoInMemory);
BENCHMARK_CAPTURE(Quantize, per_group_backward, PerGroup(), Pass::kBackward)->Apply(InCache);

void Forward(benchmark::State& state, const QuantizerSpec& spec) {
  Quantize(state, spec, Pass::kForward);
}

BENCHMARK_CAPTURE(Forward, float8_tensor, LowBit("float8", "per", "tensor"))->Apply(AlsoInMemory);
BENCHMARK_CAPTURE(Forward, float8_row, LowBit("float8", "per", "row"))->Apply(AlsoInMemory);
BENCHMARK_CAPTURE(Forward, mxfp8, LowBit("mx", "element", "e4m3"))->Apply(AlsoInMemory);
BENCHMARK_CAPTURE(Forward, mxfp4, LowBit("mx", "element", "e2m1"))->Apply(AlsoInMemory);
BENCHMARK_CAPTURE(Forward, nvfp4, {"nvfp4"})->Apply(AlsoInMemory);
BENCHMARK_CAPTURE(Forward, int4_zero_point, Int4WithZeroPoint())->Apply(AlsoInMemory);

}  // namespace
}  // namespace qparity
