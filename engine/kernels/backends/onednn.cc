#include <array>
#include <map>
#include <oneapi/dnnl/dnnl.hpp>
#include <tuple>

#include "engine/kernels/backends/backends.h"
#include "engine/kernels/backends/threads.h"

namespace qparity::kernels {
namespace {

using Layout = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;

// The tensor that a convolution computes from the other two.
enum Unknown { kX, kW, kY };

Layout LayoutOf(const dnnl::memory::dims& sizes, Tag tag) {
  return {sizes, dnnl::memory::data_type::f32, tag};
}

// The default mode comes from the environment, and may let float32 values round to bfloat16.
dnnl::primitive_attr StrictMath() {
  dnnl::primitive_attr attributes;
  attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);
  return attributes;
}

// The C++ wrapper would allocate its argument list.
void Execute(const dnnl::primitive& primitive, const dnnl::stream& stream,
             std::initializer_list<dnnl_exec_arg_t> arguments) {
  dnnl::error::wrap_c_api(
      dnnl_primitive_execute(primitive.get(), stream.get(), static_cast<int>(arguments.size()),
                             arguments.begin()),
      "oneDNN could not run a convolution");
}

// One of x, w and y: as the caller holds it, and in the layout that the primitive chose.
struct Operand {
  int argument = 0;
  dnnl::memory dense;
  dnnl::memory chosen;
  // Empty if the two layouts are the same, and then so are the two memories.
  dnnl::reorder reorder;
  int64_t workspace_offset = 0;
};

struct Plan {
  dnnl::primitive primitive;
  // Indexed by Unknown.
  std::array<Operand, 3> operands;
  // At the start of the workspace.
  dnnl::memory scratchpad;
  int64_t workspace_size = 0;
};

// In floats, rounded up to whole cache lines.
int64_t Room(const Layout& layout) {
  return static_cast<int64_t>(layout.get_size() + 63) / 64 * 16;
}

// oneDNN 2 and 3 take the same arguments in different orders. A backward pass has a `hint`.
template <typename Primitive, typename... Hint, typename... Arguments>
typename Primitive::primitive_desc Describe(const dnnl::engine& engine,
                                            const dnnl::primitive_attr& attributes,
                                            const std::tuple<Hint...>& hint,
                                            const Arguments&... arguments) {
  using Description = typename Primitive::primitive_desc;
#if DNNL_VERSION_MAJOR >= 3
  return Description(engine, arguments..., std::get<Hint>(hint)..., attributes);
#else
  return Description(typename Primitive::desc(arguments...), attributes, engine,
                     std::get<Hint>(hint)...);
#endif
}

Plan MakePlan(const dnnl::engine& engine, Unknown unknown, const ConvGeometry& geometry,
              const Shape& x, const Shape& w, const Shape& y) {
  std::array<dnnl::memory::dims, 3> sizes = {
      {{x.begin(), x.end()}, {w.begin(), w.end()}, {y.begin(), y.end()}}};
  if (geometry.groups > 1) sizes[kW] = {geometry.groups, w[0] / geometry.groups, w[1], w[2], w[3]};
  const dnnl::memory::dims stride = {geometry.stride[0], geometry.stride[1]};
  const dnnl::memory::dims gaps = {geometry.dilation[0] - 1, geometry.dilation[1] - 1};
  const dnnl::memory::dims padding = {geometry.padding[0], geometry.padding[1]};
  const Layout any_x = LayoutOf(sizes[kX], Tag::any);
  const Layout any_w = LayoutOf(sizes[kW], Tag::any);
  const Layout any_y = LayoutOf(sizes[kY], Tag::any);
  constexpr auto kDirect = dnnl::algorithm::convolution_direct;
  dnnl::primitive_attr attributes = StrictMath();
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);

  const auto forward = Describe<dnnl::convolution_forward>(
      engine, attributes, std::tuple(), dnnl::prop_kind::forward_training, kDirect, any_x, any_w,
      any_y, stride, gaps, padding, padding);
  dnnl::primitive_desc chosen = forward;
  if (unknown == kX) {
    chosen = Describe<dnnl::convolution_backward_data>(engine, attributes, std::tie(forward),
                                                       kDirect, any_x, any_w, any_y, stride, gaps,
                                                       padding, padding);
  } else if (unknown == kW) {
    chosen = Describe<dnnl::convolution_backward_weights>(engine, attributes, std::tie(forward),
                                                          kDirect, any_x, any_w, any_y, stride,
                                                          gaps, padding, padding);
  }

  Plan plan;
  plan.primitive = dnnl::primitive(chosen);
  plan.scratchpad = dnnl::memory(chosen.scratchpad_desc(), engine, DNNL_MEMORY_NONE);
  plan.workspace_size = Room(chosen.scratchpad_desc());
  plan.operands[kX].argument = unknown == kX ? DNNL_ARG_DIFF_SRC : DNNL_ARG_SRC;
  plan.operands[kW].argument = unknown == kW ? DNNL_ARG_DIFF_WEIGHTS : DNNL_ARG_WEIGHTS;
  plan.operands[kY].argument = unknown == kY ? DNNL_ARG_DST : DNNL_ARG_DIFF_DST;
  for (const Unknown which : {kX, kW, kY}) {
    Operand& operand = plan.operands[which];
    const Layout dense = LayoutOf(sizes[which], sizes[which].size() == 4 ? Tag::abcd : Tag::abcde);
    const Layout wanted = chosen.query_md(dnnl::query::exec_arg_md, operand.argument);
    operand.chosen = operand.dense = dnnl::memory(dense, engine, DNNL_MEMORY_NONE);
    if (wanted == dense) continue;
    operand.chosen = dnnl::memory(wanted, engine, DNNL_MEMORY_NONE);
    operand.reorder = which == unknown ? dnnl::reorder(operand.chosen, operand.dense, StrictMath())
                                       : dnnl::reorder(operand.dense, operand.chosen, StrictMath());
    operand.workspace_offset = plan.workspace_size;
    plan.workspace_size += Room(wanted);
  }
  return plan;
}

class OneDnnKernels : public Kernels {
 public:
  void Conv(const ConvGeometry& geometry, const ConstView& x, const ConstView& w,
            const View& y) override {
    Solve(kY, geometry, {x, w, y});
  }

  void ConvInput(const ConvGeometry& geometry, const ConstView& y, const ConstView& w,
                 const View& x) override {
    Solve(kX, geometry, {x, w, y});
  }

  void ConvWeight(const ConvGeometry& geometry, const ConstView& x, const ConstView& y,
                  const View& w) override {
    Solve(kW, geometry, {x, w, y});
  }

  void MatMul(const ConstView& a, bool transpose_a, const ConstView& b, bool transpose_b,
              const View& c) override {
    const ThreadLimit limit;
    ForEachProduct(a, transpose_a, b, transpose_b, c,
                   [](const Product& product) { Gemm(product, /*accumulate=*/false); });
  }

  void Sum(const ConstView& x, const View& y) override { BlockedSum(x, y, /*block=*/16); }

 private:
  using Tensors = std::array<ConstView, 3>;
  using PlanKey = std::array<Pair, 8>;

  const Plan& PlanFor(Unknown unknown, int threads, const ConvGeometry& geometry,
                      const Tensors& tensors) {
    const Shape& x = tensors[kX].shape;
    const Shape& w = tensors[kW].shape;
    const PlanKey key = {Pair{unknown, threads}, Pair{x[0], x[1]}, Pair{x[2], x[3]},
                         Pair{w[0], w[1]},       Pair{w[2], w[3]}, geometry.stride,
                         geometry.padding,       geometry.dilation};
    auto found = plans_.find(key);
    if (found == plans_.end()) {
      found =
          plans_.emplace(key, MakePlan(engine_, unknown, geometry, x, w, tensors[kY].shape)).first;
    }
    return found->second;
  }

  void Solve(Unknown unknown, const ConvGeometry& geometry, const Tensors& tensors) {
    const ThreadLimit limit;
    const Plan& plan = PlanFor(unknown, limit.threads(), geometry, tensors);
    if (workspace_.size() < plan.workspace_size) {
      workspace_ = Tensor::Uninitialized({plan.workspace_size});
    }
    plan.scratchpad.set_data_handle(workspace_.data());
    for (const Unknown which : {kX, kW, kY}) {
      const Operand& operand = plan.operands[which];
      operand.dense.set_data_handle(const_cast<float*>(tensors[which].data));
      if (!operand.reorder) continue;
      operand.chosen.set_data_handle(workspace_.data() + operand.workspace_offset);
      if (which != unknown) Reorder(operand.reorder, operand.dense, operand.chosen);
    }
    const auto argument = [&](Unknown which) {
      return dnnl_exec_arg_t{plan.operands[which].argument, plan.operands[which].chosen.get()};
    };
    Execute(
        plan.primitive, stream_,
        {argument(kX), argument(kW), argument(kY), {DNNL_ARG_SCRATCHPAD, plan.scratchpad.get()}});
    const Operand& result = plan.operands[unknown];
    if (result.reorder) Reorder(result.reorder, result.chosen, result.dense);
    stream_.wait();
  }

  void Reorder(const dnnl::reorder& reorder, const dnnl::memory& from, const dnnl::memory& to) {
    Execute(reorder, stream_, {{DNNL_ARG_FROM, from.get()}, {DNNL_ARG_TO, to.get()}});
  }

  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  std::map<PlanKey, Plan> plans_;
  // Shared by all plans, so that it stays in cache.
  Tensor workspace_;
};

}  // namespace

void Gemm(const Product& p, bool accumulate) {
  dnnl::error::wrap_c_api(
      dnnl_sgemm(p.a.transposed ? 'T' : 'N', p.b.transposed ? 'T' : 'N', p.m, p.n, p.k, 1, p.a.data,
                 p.a.pitch, p.b.data, p.b.pitch, accumulate ? 1 : 0, p.c, p.n),
      "oneDNN could not multiply two matrices");
}

std::shared_ptr<Kernels> MakeOneDnnKernels() { return std::make_shared<OneDnnKernels>(); }

}  // namespace qparity::kernels
