#include "scenario/value.h"

#include <cmath>
#include <cstdlib>
#include <limits>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "engine/core/overloaded.h"
#include "engine/core/text.h"

namespace qparity::scenario {
namespace {

using Limits = std::numeric_limits<int64_t>;

absl::StatusOr<Setting> AsSetting(const Value& value) {
  using Result = absl::StatusOr<Setting>;
  const auto list = [&](Value::List /*list*/) -> Result {
    std::vector<int64_t> numbers;
    for (const Value& item : value.items) {
      QP_ASSIGN_OR_RETURN(numbers.emplace_back(), item.AsWhole(Limits::min(), Limits::max()));
    }
    return Setting(numbers);
  };
  const auto table = [&](Value::Table /*table*/) -> Result {
    return value.MustBe("a number, a word or a list");
  };
  return std::visit(
      Overloaded{list, table, [](const auto& plain) -> Result { return Setting(plain); }},
      value.content);
}

}  // namespace

std::string Value::Place() const { return absl::StrCat(file->string(), ":", line); }

absl::Status Value::MustBe(absl::string_view wanted) const {
  const std::string given =
      std::visit(Overloaded{[](Table /*table*/) { return std::string("a table"); },
                            [](List /*list*/) { return std::string("a list"); },
                            [](const auto& plain) { return SettingText(plain); }},
                 content);
  return Error(key, " must be ", wanted, ", not ", given);
}

absl::Status Value::Locate(const absl::Status& status) const {
  const std::optional<std::string> name = SettingAtFault(status);
  const Value* setting = name ? Find(*name) : nullptr;
  return At((setting != nullptr ? setting : this)->Place(), status);
}

absl::Status Value::CheckKeys(const Names& known) const {
  if (!Is<Table>()) return MustBe("a table");
  for (const Value& item : items) {
    if (absl::c_linear_search(known, item.key)) continue;
    return item.Error("unknown key \"", item.key, "\"; ", Suggestion(item.key, known));
  }
  return absl::OkStatus();
}

const Value* Value::Find(absl::string_view name) const {
  if (!Is<Table>()) return nullptr;
  const auto found = absl::c_find_if(items, [&](const Value& item) { return item.key == name; });
  return found == items.end() ? nullptr : &*found;
}

Value Value::Section(absl::string_view name) const {
  const Value* found = Find(name);
  return found != nullptr ? *found : Value{.key = std::string(name), .file = file, .line = line};
}

absl::StatusOr<const Value*> Value::Require(absl::string_view name,
                                            absl::string_view example) const {
  if (!Is<Table>()) return MustBe("a table");
  if (const Value* found = Find(name)) return found;
  return Error(key, " has no ", name, "; add ", name, " = ", example);
}

absl::StatusOr<Settings> Value::SettingsExcept(const Names& names) const {
  if (!Is<Table>()) return MustBe("a table");
  Settings settings;
  for (const Value& item : items) {
    if (absl::c_linear_search(names, item.key)) continue;
    QP_ASSIGN_OR_RETURN(settings[item.key], AsSetting(item));
  }
  return settings;
}

absl::Status Value::Read(absl::string_view name, bool& into) const {
  const Value* value = Find(name);
  if (value == nullptr) return absl::OkStatus();
  if (!value->Is<bool>()) return value->MustBe("true or false");
  into = std::get<bool>(value->content);
  return absl::OkStatus();
}

absl::Status Value::Read(absl::string_view name, int64_t& into, int64_t least, int64_t most) const {
  const Value* value = Find(name);
  if (value == nullptr) return absl::OkStatus();
  QP_ASSIGN_OR_RETURN(into, value->AsWhole(least, most));
  return absl::OkStatus();
}

absl::Status Value::Read(absl::string_view name, double& into) const {
  const Value* value = Find(name);
  if (value == nullptr) return absl::OkStatus();
  QP_ASSIGN_OR_RETURN(into, value->AsNumber());
  return absl::OkStatus();
}

absl::Status Value::Read(absl::string_view name, std::string& into) const {
  const Value* value = Find(name);
  if (value == nullptr) return absl::OkStatus();
  if (!value->Is<std::string>()) return value->MustBe("text in quotes");
  into = std::get<std::string>(value->content);
  return into.empty() ? value->MustBe("a name") : absl::OkStatus();
}

absl::Status Value::Read(absl::string_view name, std::string& into, const Names& choices) const {
  const Value* value = Find(name);
  if (value == nullptr) return absl::OkStatus();
  QP_ASSIGN_OR_RETURN(into, value->AsChoice(choices));
  return absl::OkStatus();
}

absl::Status Value::Read(absl::string_view name, Names& into) const {
  const Value* value = Find(name);
  if (value == nullptr) return absl::OkStatus();
  into.clear();
  for (const Value* item : value->AsList()) {
    if (!item->Is<std::string>()) return item->MustBe("a name in quotes, or a list of them");
    into.push_back(std::get<std::string>(item->content));
  }
  return absl::OkStatus();
}

absl::Status Value::Read(absl::string_view name, std::vector<int64_t>& into, int64_t least) const {
  const Value* value = Find(name);
  if (value == nullptr) return absl::OkStatus();
  into.clear();
  for (const Value* item : value->AsList()) {
    QP_ASSIGN_OR_RETURN(into.emplace_back(), item->AsWhole(least, Limits::max()));
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> Value::AsWhole(int64_t least, int64_t most) const {
  std::optional<int64_t> whole;
  if (Is<int64_t>()) whole = std::get<int64_t>(content);
  if (const auto* real = std::get_if<double>(&content)) {
    if (std::abs(*real) <= 0x1p53 && *real == std::floor(*real)) whole = std::llround(*real);
  }
  if (!whole) return MustBe("a whole number");
  if (*whole < least) return MustBe(absl::StrCat(least, " or more"));
  if (*whole > most) return MustBe(absl::StrCat("at most ", most));
  return *whole;
}

absl::StatusOr<double> Value::AsNumber() const {
  if (Is<int64_t>()) return static_cast<double>(std::get<int64_t>(content));
  if (Is<double>()) return std::get<double>(content);
  return MustBe("a number");
}

absl::StatusOr<std::string> Value::AsChoice(const Names& choices) const {
  const auto* typed = std::get_if<std::string>(&content);
  if (typed == nullptr)
    return MustBe(absl::StrCat("a word in quotes, such as \"", choices[0], "\""));
  for (const std::string& choice : choices) {
    if (SameKeyword(choice, *typed)) return choice;
  }
  return Error(key, " cannot be \"", *typed, "\"; ", Suggestion(*typed, choices));
}

absl::StatusOr<std::filesystem::path> Value::AsPath() const {
  const auto* text = std::get_if<std::string>(&content);
  if (text == nullptr || text->empty() || absl::StrContains(*text, '\0')) {
    return MustBe("a path in quotes");
  }
  const char* home = std::getenv("HOME");
  if (home != nullptr && absl::StartsWith(*text, "~/")) {
    return std::filesystem::path(home) / text->substr(2);
  }
  return file->parent_path() / *text;
}

std::vector<const Value*> Value::AsList() const {
  if (!Is<List>()) return {this};
  std::vector<const Value*> list;
  list.reserve(items.size());
  for (const Value& item : items) list.push_back(&item);
  return list;
}

}  // namespace qparity::scenario
