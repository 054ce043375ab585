#include <algorithm>
#include <charconv>
#include <cmath>

#include "absl/strings/cord.h"
#include "absl/strings/str_join.h"
#include "engine/core/overloaded.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity {
namespace {

constexpr char kSettingPayload[] = "qparity/setting";

std::string DoubleText(double value) {
  std::array<char, 32> text;
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

std::optional<int64_t> WholeNumber(const Setting& setting) {
  if (const auto* whole = std::get_if<int64_t>(&setting)) return *whole;
  const auto* real = std::get_if<double>(&setting);
  if (real != nullptr && std::abs(*real) <= 0x1p53 && *real == std::floor(*real)) {
    return static_cast<int64_t>(*real);
  }
  return std::nullopt;
}

}  // namespace

std::string SettingText(const Setting& setting) {
  return std::visit(
      Overloaded{[](bool value) { return std::string(value ? "true" : "false"); },
                 [](int64_t value) { return absl::StrCat(value); },
                 [](double value) { return DoubleText(value); },
                 [](const std::string& value) { return absl::StrCat("\"", value, "\""); },
                 [](const std::vector<int64_t>& values) {
                   return absl::StrCat("[", absl::StrJoin(values, ", "), "]");
                 }},
      setting);
}

std::string SettingsText(const Settings& settings) {
  return absl::StrJoin(settings, ", ", [](std::string* out, const auto& entry) {
    absl::StrAppend(out, entry.first, "=", SettingText(entry.second));
  });
}

const Setting* SettingsReader::Find(const char* name) {
  known_.emplace_back(name);
  const auto found = settings_.find(name);
  return found == settings_.end() ? nullptr : &found->second;
}

void SettingsReader::Refuse(const char* name, absl::string_view wanted) {
  const std::string given = SettingText(settings_.at(name));
  status_.Update(BadSetting(name, absl::StrCat(name, " must be ", wanted, ", not ", given)));
}

void SettingsReader::operator()(const char* name, bool& field) {
  const Setting* setting = Find(name);
  if (setting == nullptr) return;
  if (!std::holds_alternative<bool>(*setting)) return Refuse(name, "true or false");
  field = std::get<bool>(*setting);
}

void SettingsReader::operator()(const char* name, int64_t& field) {
  const Setting* setting = Find(name);
  if (setting == nullptr) return;
  const std::optional<int64_t> whole = WholeNumber(*setting);
  if (!whole) return Refuse(name, "a whole number");
  field = *whole;
}

void SettingsReader::operator()(const char* name, double& field) {
  const Setting* setting = Find(name);
  if (setting == nullptr) return;
  if (const auto* whole = std::get_if<int64_t>(setting)) {
    field = static_cast<double>(*whole);
  } else if (const auto* real = std::get_if<double>(setting); real && !std::isnan(*real)) {
    field = *real;
  } else {
    Refuse(name, "a number");
  }
}

void SettingsReader::operator()(const char* name, Pair& field) {
  const Setting* setting = Find(name);
  if (setting == nullptr) return;
  const auto* list = std::get_if<std::vector<int64_t>>(setting);
  if (const std::optional<int64_t> whole = WholeNumber(*setting)) {
    field = {*whole, *whole};
  } else if (list != nullptr && list->size() == 2) {
    field = {list->front(), list->back()};
  } else {
    Refuse(name, "a whole number or [height, width]");
  }
}

void SettingsReader::operator()(const char* name, std::vector<int64_t>& field) {
  const Setting* setting = Find(name);
  if (setting == nullptr) return;
  const auto* list = std::get_if<std::vector<int64_t>>(setting);
  if (list == nullptr) return Refuse(name, "a list of whole numbers");
  field = *list;
}

void SettingsReader::operator()(const char* name, std::string& field,
                                const std::vector<std::string>& choices) {
  const Setting* setting = Find(name);
  if (setting == nullptr) return;
  if (const auto* typed = std::get_if<std::string>(setting)) {
    for (const std::string& choice : choices) {
      if (SameKeyword(*typed, choice)) {
        field = choice;
        return;
      }
    }
  }
  Refuse(name, absl::StrCat("one of \"", absl::StrJoin(choices, "\", \""), "\""));
}

absl::Status SettingsReader::Finish() const {
  for (const auto& [name, setting] : settings_) {
    if (std::find(known_.begin(), known_.end(), name) != known_.end()) continue;
    const std::string fix = known_.empty() ? "remove it" : Suggestion(name, known_);
    return BadSetting(name, absl::StrCat("unknown key \"", name, "\"; ", fix));
  }
  return status_;
}

absl::Status BadSetting(absl::string_view name, absl::string_view message) {
  absl::Status status = BadInput(message);
  status.SetPayload(kSettingPayload, absl::Cord(name));
  return status;
}

std::optional<std::string> SettingAtFault(const absl::Status& status) {
  const auto payload = status.GetPayload(kSettingPayload);
  if (!payload) return std::nullopt;
  return std::string(*payload);
}

}  // namespace qparity
