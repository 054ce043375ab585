// The arithmetic that the two engines share, and its backends.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "qparity/core.h"

namespace qparity {

struct ConvGeometry {
  Pair stride = {1, 1};
  Pair padding = {0, 0};
  Pair dilation = {1, 1};
  int64_t groups = 1;
};

// The long sums, whose bits depend on the order of their terms. Outputs are overwritten and
// overlap no input. An object caches what it prepared for each shape, so it serves one thread.
class Kernels {
 public:
  virtual ~Kernels() = default;

  // x [N, C, H, W], w [K, C / groups, kh, kw], y [N, K, oh, ow]. The three are the partial
  // derivatives of one trilinear form; a transposed convolution is ConvInput.
  virtual void Conv(const ConvGeometry& geometry, const ConstView& x, const ConstView& w,
                    const View& y) = 0;
  virtual void ConvInput(const ConvGeometry& geometry, const ConstView& y, const ConstView& w,
                         const View& x) = 0;
  virtual void ConvWeight(const ConvGeometry& geometry, const ConstView& x, const ConstView& y,
                          const View& w) = 0;

  // c [..., m, n] = a [..., m, k] times b [..., k, n], with equal leading sizes. A transposed
  // operand has its last two axes the other way round.
  virtual void MatMul(const ConstView& a, bool transpose_a, const ConstView& b, bool transpose_b,
                      const View& c) = 0;

  // Sums x over the axes along which y, aligned at the last axis, broadcasts to it.
  virtual void Sum(const ConstView& x, const View& y) = 0;
};

// "onednn"; "auto", which has faster loops of its own for convolutions of few channels; "unfold",
// which turns convolutions into matrix products and splits each sum in two; "plain", sequential
// loops that allocate nothing.
absl::StatusOr<std::shared_ptr<Kernels>> MakeKernels(absl::string_view backend = "auto");
std::vector<std::string> KernelBackends();

// How many threads oneDNN may use for the kernels that the calling thread runs; 1 unless set.
void SetKernelThreads(int threads);

// For a dump's header: the SIMD target in use and oneDNN's version.
std::string KernelEnvironment();

}  // namespace qparity

namespace qparity::kernels {

struct PoolWindow {
  Pair kernel;
  Pair stride;
  Pair padding;
};

}  // namespace qparity::kernels
