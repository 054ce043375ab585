#pragma once  // Public API.

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace qparity {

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

}  // namespace qparity
