#include "engine/quant/level_grid.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <string>

#include "engine/core/text.h"
#include "engine/quant/low_bit.h"
#include "engine/quant/paddle_arithmetic.h"
#include "engine/quant/torch_qparams.h"
#include "engine/quant/torch_settings.h"
#include "qparity/core.h"

namespace qparity {
namespace {

constexpr float kEps = std::numeric_limits<float>::epsilon();

// Reads the grid from the settings and the state that docs/quantizers.md lists for each kind.
class GridReader {
 public:
  using Result = absl::StatusOr<std::optional<LevelGrid>>;

  GridReader(QuantizerSpec spec, const QuantizerState& names, const QuantizerCall& call)
      : spec_(std::move(spec)), x_(call.x) {
    for (size_t i = 0; i < names.buffers.size(); ++i) {
      state_[names.buffers[i].name] = call.buffers[i];
    }
    for (size_t i = 0; i < names.parameters.size(); ++i) {
      state_[names.parameters[i].name] = call.parameters[i];
    }
  }

  Result Read() const {
    const std::string& kind = spec_.kind;
    if (kind == "paddle.output_scale") return std::nullopt;
    if (kind.starts_with("paddle.") && kind.ends_with("abs_max")) return Paddle();
    if (kind == "torch.fake_quantize" || kind == "torch.fused") return Torch();
    if (kind == "torch.learnable") return Learned();
    if (kind == "torchao.per_group") return Grouped();
    if (kind == "onnx.qdq") return Qdq();
    if (kind == "nni.qat") return Nni();
    if (kind == "nni.dorefa") return DoReFa();
    if (kind == "nni.bnn") return Unfixed(PerTensor(1, 0, -1, 1));
    if (kind == "mxnet.int8") return Mxnet(-128, 127);
    if (kind == "mxnet.uint8") return Mxnet(0, 255);
    if (kind == "torchao.per_token") return BadInput(kind, " takes new scales from each input");
    if (LowBitQuantizers().contains(kind)) {
      return BadInput(kind, " is a low-bit format, which only the two training engines run");
    }
    return BadInput(kind, " has no known scale and zero point");
  }

 private:
  template <typename T>
  T Get(const char* setting) const {
    return std::get<T>(spec_.settings.at(setting));
  }
  float Scalar(const char* name) const { return state_.at(name)[0]; }
  std::vector<float> Values(const char* name) const {
    return {state_.at(name).begin(), state_.at(name).end()};
  }
  int64_t HighestUnsigned() const { return (int64_t{1} << Get<int64_t>("bits")) - 1; }

  LevelGrid PerTensor(float scale, float zero_point, int64_t lowest, int64_t highest) const {
    return {{scale}, {zero_point}, lowest, highest, std::nullopt, x_.size()};
  }

  static LevelGrid Unfixed(LevelGrid grid) {
    grid.fixed = false;
    return grid;
  }

  void SetAxis(LevelGrid& grid) const {
    const auto axis = Get<int64_t>("axis");
    grid.axis = axis < 0 ? axis + std::ssize(x_.shape) : axis;
    grid.inner = ElementCount(Shape(x_.shape.begin() + *grid.axis + 1, x_.shape.end()));
  }

  Result Paddle() const {
    if (!Get<bool>("dequantize")) return BadInput(spec_.kind, " gives levels, not values, here");
    const float levels = paddle::Levels(Get<int64_t>("bits"));
    const auto highest = static_cast<int64_t>(levels);
    const bool even = Get<std::string>("rounding") == "even";
    LevelGrid grid = PerTensor(0, 0, even ? -highest - 1 : -highest, highest);
    grid.scale = Values("scale");
    for (float& scale : grid.scale) scale /= levels;
    grid.zero_point.resize(grid.scale.size());
    if (spec_.settings.contains("axis")) SetAxis(grid);
    return grid;
  }

  LevelGrid Stored(int64_t lowest, int64_t highest) const {
    LevelGrid grid = {Values("scale"), Values("zero_point"), lowest, highest, {}, x_.size()};
    if (Get<bool>("per_channel")) SetAxis(grid);
    return grid;
  }

  LevelGrid Qdq() const {
    LevelGrid grid = Stored(Get<int64_t>("quant_min"), Get<int64_t>("quant_max"));
    if (Get<int64_t>("block_size") == 0) return grid;
    grid.inner = Get<int64_t>("block_size");
    return Unfixed(grid);
  }

  LevelGrid TorchStored() const {
    const pytorch::Levels levels = {Get<int64_t>("bits"), Get<bool>("signed"),
                                    Get<int64_t>("quant_min"), Get<int64_t>("quant_max"),
                                    Get<bool>("reduce_range")};
    return Stored(levels.lowest(), levels.highest());
  }

  Result Torch() const {
    if (Scalar("fake_quant_enabled") == 0) return std::nullopt;
    return TorchStored();
  }

  LevelGrid Learned() const {
    LevelGrid grid = TorchStored();
    const bool symmetric = Get<std::string>("scheme") == "symmetric";
    const pytorch::Ends ends = {static_cast<float>(grid.lowest), static_cast<float>(grid.highest)};
    for (float& scale : grid.scale) scale = pytorch::Greatest(scale, kEps);
    for (float& zero : grid.zero_point) zero = pytorch::NearestLevel(symmetric ? 0 : zero, ends);
    return grid;
  }

  LevelGrid Grouped() const {
    const int64_t highest = HighestUnsigned() / 2;
    LevelGrid grid = {.lowest = -highest - 1,
                      .highest = highest,
                      .inner = Get<int64_t>("group_size"),
                      .fixed = false};
    const pytorch::Ends ends = {static_cast<float>(grid.lowest), static_cast<float>(highest)};
    for (int64_t start = 0; start < x_.size(); start += grid.inner) {
      const kernels::Range range = kernels::MinMax(x_.data + start, grid.inner);
      grid.scale.push_back(pytorch::SymmetricQparams(range, ends, kEps, 0).scale);
    }
    grid.zero_point.resize(grid.scale.size());
    return grid;
  }

  Result Nni() const {
    const float number = Scalar("steps") + (Get<std::string>("form") == "weight" ? 0.0F : 1.0F);
    const int64_t start = std::max<int64_t>(Get<int64_t>("start_step"), 1);
    if (number < static_cast<float>(start)) return std::nullopt;
    return PerTensor(Scalar("scale"), Scalar("zero_point"), 0, HighestUnsigned());
  }

  // Its values are the odd multiples of 1 / top, which int8 holds as they are up to 7 bits.
  LevelGrid DoReFa() const {
    const int64_t top = HighestUnsigned();
    const auto span = static_cast<float>(top);
    return Unfixed(top <= 127 ? PerTensor(1 / span, 0, -top, top)
                              : PerTensor(2 / span, span / 2, 0, top));
  }

  LevelGrid Mxnet(int64_t lowest, int64_t highest) const {
    const float reach = std::max(std::abs(Scalar("min")), std::abs(Scalar("max")));
    return PerTensor(reach / (static_cast<float>(highest) + 0.5F), 0, lowest, highest);
  }

  QuantizerSpec spec_;
  ConstView x_;
  std::map<std::string, ConstView> state_;
};

}  // namespace

bool LevelGrid::HasWholeZeroPoints() const {
  return std::all_of(zero_point.begin(), zero_point.end(),
                     [](float zero) { return zero == std::floor(zero); });
}

absl::StatusOr<std::vector<int32_t>> LevelGrid::LevelsOf(const ConstView& output) const {
  std::vector<int32_t> levels(output.size());
  const auto low = static_cast<double>(lowest);
  const auto high = static_cast<double>(highest);
  for (int64_t start = 0; start < std::ssize(levels); start += inner) {
    const int64_t channel = ChannelOf(start);
    // A channel of zeros has the scale 0.
    const double gain = scale[channel] == 0 ? 0 : 1.0 / scale[channel];
    for (int64_t i = start; i < start + inner; ++i) {
      const double level = std::rint(output[i] * gain + zero_point[channel]);
      if (!(level >= low && level <= high)) {
        return BadInput("its value ", NumberText(output[i]), " lies on no level of the scale ",
                        NumberText(scale[channel]), ", so no integer can hold it");
      }
      levels[i] = static_cast<int32_t>(level);
    }
  }
  return levels;
}

absl::StatusOr<std::optional<LevelGrid>> GridOf(const Quantizer& quantizer,
                                                const QuantizerCall& call) {
  QP_ASSIGN_OR_RETURN(const QuantizerState names, quantizer.InitialState(call.x.shape));
  return GridReader(quantizer.spec(), names, call).Read();
}

}  // namespace qparity
