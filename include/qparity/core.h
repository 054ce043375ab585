// Errors, tensors, settings and random numbers.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

// ---- Errors ----

#define QP_RETURN_IF_ERROR(expression)                                            \
  do {                                                                            \
    if (absl::Status qp_status = (expression); !qp_status.ok()) return qp_status; \
  } while (false)

#define QP_JOIN_INNER(a, b) a##b
#define QP_JOIN(a, b) QP_JOIN_INNER(a, b)
#define QP_ASSIGN_OR_RETURN(target, ...)                                          \
  auto QP_JOIN(qp_or_, __LINE__) = (__VA_ARGS__);                                 \
  if (!QP_JOIN(qp_or_, __LINE__).ok()) return QP_JOIN(qp_or_, __LINE__).status(); \
  target = *std::move(QP_JOIN(qp_or_, __LINE__))

namespace qparity {

// An error in what the user gave us. The message names the place and the fix.
template <typename... Pieces>
absl::Status BadInput(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(pieces...));
}

// Puts "place: " in front of an error's message.
inline absl::Status At(absl::string_view place, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(place, ": ", status.message())};
}

template <typename T>
absl::StatusOr<T> At(absl::string_view place, absl::StatusOr<T> result) {
  if (result.ok()) return result;
  return At(place, result.status());
}

// ---- Tensors ----

inline constexpr int kMaxRank = 8;
inline constexpr int64_t kMaxElements = int64_t{1} << 31;

// Row-major. A scalar has the empty shape.
using Shape = absl::InlinedVector<int64_t, kMaxRank>;

int64_t ElementCount(const Shape& shape);
// "[32, 1, 28, 28]"
std::string ShapeText(const Shape& shape);
// The coordinates of a flat index.
Shape Coordinates(const Shape& shape, int64_t index);

// Dense memory that somebody else owns.
template <typename T>
struct BasicView {
  T* data = nullptr;
  Shape shape;

  int64_t size() const { return ElementCount(shape); }
  T* begin() const { return data; }
  T* end() const { return data + size(); }
  T& operator[](int64_t index) const { return data[index]; }
  operator BasicView<const T>() const { return {data, shape}; }
};
using View = BasicView<float>;
using ConstView = BasicView<const float>;

// An owned float32 array; a copy is a deep copy. Labels and token ids are floats too, which is
// exact up to 2^24.
class Tensor {
 public:
  // Holds no element and has the shape [0].
  Tensor() = default;
  explicit Tensor(Shape shape, float fill = 0.0F);
  // `values` must hold one value per element.
  Tensor(Shape shape, const std::vector<float>& values);
  explicit Tensor(const ConstView& view);
  static Tensor Scalar(float value) { return Tensor(Shape{}, value); }
  // For a tensor that is about to be written whole.
  static Tensor Uninitialized(Shape shape);

  Tensor(const Tensor& other) : Tensor(other.view()) {}
  Tensor(Tensor&& other) noexcept { *this = std::move(other); }
  Tensor& operator=(const Tensor& other) { return *this = Tensor(other); }
  Tensor& operator=(Tensor&& other) noexcept;
  // The same memory, not a copy. For tensors that are never written again.
  Tensor Share() const;

  const Shape& shape() const { return shape_; }
  int64_t size() const { return size_; }
  float* data() { return data_.get(); }
  const float* data() const { return data_.get(); }
  float* begin() { return data(); }
  float* end() { return data() + size_; }
  const float* begin() const { return data(); }
  const float* end() const { return data() + size_; }
  float& operator[](int64_t index) { return data_[index]; }
  float operator[](int64_t index) const { return data_[index]; }
  View view() { return {data(), shape_}; }
  ConstView view() const { return {data(), shape_}; }

 private:
  Shape shape_ = {0};
  int64_t size_ = 0;
  std::shared_ptr<float[]> data_;
};

// Same shape and same bits.
bool Identical(const ConstView& a, const ConstView& b);

// Tensors by key, in a fixed order.
using TensorMap = std::map<std::string, Tensor, std::less<>>;

// ---- Steps ----

enum class Mode { kTrain, kEval };

inline const char* ModeName(Mode mode) { return mode == Mode::kTrain ? "train" : "eval"; }

// All that an op may know about the step it runs in.
struct StepContext {
  // Counts from 0, over training and eval steps alike.
  int64_t step = 0;
  Mode mode = Mode::kTrain;
  uint64_t seed = 0;

  bool training() const { return mode == Mode::kTrain; }
};

// ---- Settings ----

// Height, then width.
using Pair = std::array<int64_t, 2>;

// The attributes of an op, a quantizer or an optimizer by name, as scenarios and dumps hold them.
using Setting = std::variant<bool, int64_t, double, std::string, std::vector<int64_t>>;
using Settings = std::map<std::string, Setting, std::less<>>;

// As it would be written in a scenario.
std::string SettingText(const Setting& setting);
// "bits=8, rate=0.9"
std::string SettingsText(const Settings& settings);

// A struct with attributes lists them once, and can then be read from and written to Settings:
//
//   template <typename Visit> void Fields(Visit& visit) {
//     visit("bits", bits);
//     visit("rounding", rounding, {"even", "away"});  // a keyword, held as a std::string
//   }
class SettingsReader {
 public:
  explicit SettingsReader(const Settings& settings) : settings_(settings) {}

  // Each leaves the field as it is when the setting is absent.
  void operator()(const char* name, bool& field);
  void operator()(const char* name, int64_t& field);
  void operator()(const char* name, double& field);
  void operator()(const char* name, Pair& field);
  void operator()(const char* name, std::vector<int64_t>& field);
  void operator()(const char* name, std::string& field, const std::vector<std::string>& choices);

  // The first setting that was of the wrong type, or that no field asked for.
  absl::Status Finish() const;

 private:
  const Setting* Find(const char* name);
  void Refuse(const char* name, absl::string_view wanted);

  const Settings& settings_;
  std::vector<std::string> known_;
  absl::Status status_;
};

struct SettingsWriter {
  template <typename T>
  void operator()(const char* name, const T& field, const std::vector<std::string>& = {}) {
    settings[name] = field;
  }
  void operator()(const char* name, const Pair& field) {
    settings[name] = std::vector<int64_t>(field.begin(), field.end());
  }

  Settings settings;
};

template <typename Struct>
absl::Status ReadFields(const Settings& settings, Struct& into) {
  SettingsReader reader(settings);
  into.Fields(reader);
  return reader.Finish();
}

template <typename Struct>
Settings WriteFields(Struct from) {
  SettingsWriter writer;
  from.Fields(writer);
  return writer.settings;
}

// An error that remembers the setting it is about, so that a file reader can point at its line.
absl::Status BadSetting(absl::string_view name, absl::string_view message);
std::optional<std::string> SettingAtFault(const absl::Status& status);

// ---- Random numbers ----

// A counter-based stream: every draw is a pure function of seed, name, step and index, so any
// engine gets the same numbers in any order.
class RandomStream {
 public:
  RandomStream(uint64_t seed, absl::string_view name, int64_t step = 0);

  uint64_t Bits(int64_t index) const { return Mix(key_ + kGolden * static_cast<uint64_t>(index)); }
  // In [0, 1).
  float Uniform(int64_t index) const { return static_cast<float>(Bits(index) >> 40) * 0x1p-24F; }
  // In [0, limit).
  int64_t Below(int64_t index, int64_t limit) const {
    return static_cast<int64_t>(Bits(index) % static_cast<uint64_t>(limit));
  }
  // Mean 0, variance 1.
  float Normal(int64_t index) const;

 private:
  static constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;

  // The SplitMix64 finalizer.
  static uint64_t Mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return x ^ (x >> 31);
  }

  uint64_t key_;
};

}  // namespace qparity
