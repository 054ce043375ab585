#include "compare/storage/dump/dtype.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "absl/strings/str_join.h"
#include "engine/core/text.h"

namespace qparity {
namespace {

static_assert(std::numeric_limits<long double>::digits >= 64);

struct DTypeFacts {
  const char* name;
  size_t bytes;
  double epsilon = 0;
  // Of a float8: its smallest and its largest positive number.
  double smallest = 0;
  double largest = 0;
};

// By the types' numbers.
constexpr std::array<DTypeFacts, kDTypeCount> kDTypes = {{
    {"float32", 4, 0x1p-23},
    {"float64", 8, 0x1p-52},
    {"float16", 2, 0x1p-10},
    {"bfloat16", 2, 0x1p-7},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"uint8", 1},
    {"uint16", 2},
    {"uint32", 4},
    {"uint64", 8},
    {"bool", 1},
    {"float8_e4m3fn", 2, 0x1p-3, 0x1p-9, 448},
    {"float8_e4m3fnuz", 2, 0x1p-3, 0x1p-10, 240},
    {"float8_e5m2", 2, 0x1p-2, 0x1p-16, 57344},
    {"float8_e5m2fnuz", 2, 0x1p-2, 0x1p-17, 57344},
    {"float8_e8m0fnu", 2, 1, 0x1p-127, 0x1p127},
}};

const DTypeFacts& FactsOf(DType type) { return kDTypes[static_cast<size_t>(type)]; }

float FromBfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

float FromFloat16(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t rest = bits & 0x7FFFU;
  if (rest >= 0x7C00) return std::bit_cast<float>(sign | 0x7F800000 | rest << 13);
  const float size = rest < 0x400 ? static_cast<float>(rest) * 0x1p-24F
                                  : std::bit_cast<float>((rest << 13) + ((127 - 15) << 23));
  return sign != 0 ? -size : size;
}

bool Float8Has(DType type, float value) {
  if (std::isnan(value)) return true;
  if (std::isinf(value)) return type == DType::kFloat8E5m2;
  if (type == DType::kFloat8E8m0fnu && !(value > 0)) return false;
  if (value == 0) return true;
  const DTypeFacts& facts = FactsOf(type);
  const double size = std::abs(value);
  const double spacing = std::max(std::ldexp(facts.epsilon, std::ilogb(size)), facts.smallest);
  return size <= facts.largest && size / spacing == std::floor(size / spacing);
}

// Calls use(index, number) for each element, with a type that holds the number exactly.
template <typename Use>
void EachNumber(const TypedView& view, const Use& use) {
  const auto each = [&]<typename Bits>(Bits bits, const auto& decode) {
    const auto* bytes = static_cast<const char*>(view.data);
    for (int64_t i = 0, size = ElementCount(view.shape); i < size; ++i) {
      std::memcpy(&bits, bytes + i * sizeof bits, sizeof bits);
      use(i, decode(bits));
    }
  };
  const auto as_it_is = [](auto number) { return number; };
  switch (view.type) {
    case DType::kFloat32:
      return each(float{}, as_it_is);
    case DType::kFloat64:
      return each(double{}, as_it_is);
    case DType::kFloat16:
      return each(uint16_t{}, FromFloat16);
    case DType::kInt8:
      return each(int8_t{}, as_it_is);
    case DType::kInt16:
      return each(int16_t{}, as_it_is);
    case DType::kInt32:
      return each(int32_t{}, as_it_is);
    case DType::kInt64:
      return each(int64_t{}, as_it_is);
    case DType::kUint8:
      return each(uint8_t{}, as_it_is);
    case DType::kUint16:
      return each(uint16_t{}, as_it_is);
    case DType::kUint32:
      return each(uint32_t{}, as_it_is);
    case DType::kUint64:
      return each(uint64_t{}, as_it_is);
    case DType::kBool:
      return each(uint8_t{}, [](uint8_t byte) { return byte != 0; });
    case DType::kBfloat16:
    case DType::kFloat8E4m3fn:
    case DType::kFloat8E4m3fnuz:
    case DType::kFloat8E5m2:
    case DType::kFloat8E5m2fnuz:
    case DType::kFloat8E8m0fnu:
      return each(uint16_t{}, FromBfloat16);
  }
}

}  // namespace

const char* DTypeName(DType type) { return FactsOf(type).name; }

absl::StatusOr<DType> ParseDType(absl::string_view name) {
  std::vector<const char*> names;
  for (const DTypeFacts& facts : kDTypes) {
    if (name == facts.name) return static_cast<DType>(&facts - kDTypes.data());
    names.push_back(facts.name);
  }
  return BadInput("a dump cannot hold the type \"", Printable(name), "\"; it holds ",
                  absl::StrJoin(names, ", "));
}

double EpsilonOf(DType type) { return FactsOf(type).epsilon; }

bool IsWide(DType type) { return type != DType::kFloat32 && ElementBytes(type) >= sizeof(float); }

DType CarrierOf(DType type) { return FactsOf(type).largest > 0 ? DType::kBfloat16 : type; }

size_t ElementBytes(DType type) { return FactsOf(type).bytes; }

absl::StatusOr<std::vector<uint16_t>> Bfloat16Bits(std::span<const float> values, DType type) {
  constexpr uint16_t kQuiet = 0x40;
  std::vector<uint16_t> elements(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    const auto bits = std::bit_cast<uint32_t>(values[i]);
    elements[i] = bits >> 16;
    const bool fits = (bits & 0xFFFF) == 0;
    if (fits && (type == DType::kBfloat16 || Float8Has(type, values[i]))) continue;
    if (!std::isnan(values[i])) {
      return BadInput(DTypeName(type), " has no value ", NumberText(values[i]),
                      "; name the type that the tensor has");
    }
    // Without its low bits, a NaN might be an infinity.
    elements[i] |= kQuiet;
  }
  return elements;
}

ExactTensor ToExact(const TypedView& view) {
  ExactTensor exact = {view.shape, std::vector<double>(ElementCount(view.shape))};
  EachNumber(view, [&]<typename Number>(int64_t i, Number number) {
    exact.values[i] = static_cast<double>(number);
    if constexpr (std::is_integral_v<Number> && sizeof(Number) == sizeof(double)) {
      if (std::abs(exact.values[i]) < 0x1p53) return;
      const long double rest = static_cast<long double>(number) - exact.values[i];
      if (rest == 0) return;
      exact.remainders.resize(exact.values.size());
      exact.remainders[i] = static_cast<int64_t>(rest);
    }
  });
  return exact;
}

Tensor ToFloat32(const TypedView& view) {
  Tensor tensor = Tensor::Uninitialized(view.shape);
  float* const values = tensor.data();
  EachNumber(view, [&](int64_t i, auto number) { values[i] = static_cast<float>(number); });
  return tensor;
}

}  // namespace qparity
