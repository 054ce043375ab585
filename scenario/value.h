#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "qparity/core.h"

namespace qparity::scenario {

using Names = std::vector<std::string>;

// A piece of a scenario file that knows where it was written, so that every error can say so.
struct Value {
  struct List {};
  struct Table {};

  std::variant<Table, List, bool, int64_t, double, std::string> content;
  // Of a list or a table, in the file's order.
  std::vector<Value> items;
  // An item of a list has the list's key.
  std::string key;
  std::shared_ptr<const std::filesystem::path> file;
  int line = 1;

  template <typename T>
  bool Is() const {
    return std::holds_alternative<T>(content);
  }

  // "<file>:<line>"
  std::string Place() const;
  template <typename... Pieces>
  absl::Status Error(const Pieces&... pieces) const {
    return BadInput(Place(), ": ", pieces...);
  }
  // "<key> must be <wanted>, not <this>"
  absl::Status MustBe(absl::string_view wanted) const;
  // Puts in front of an error the place of its SettingAtFault, or else of this table.
  absl::Status Locate(const absl::Status& status) const;
  template <typename T>
  absl::StatusOr<T> Locate(absl::StatusOr<T> result) const {
    if (result.ok()) return result;
    return Locate(result.status());
  }

  // Fails unless this is a table with no other keys.
  absl::Status CheckKeys(const Names& known) const;
  // Null if this is no table, or lacks the key.
  const Value* Find(absl::string_view name) const;
  // An empty table at this place if the key is absent.
  Value Section(absl::string_view name) const;
  // Fails with "<name> is missing; add <name> = <example>".
  absl::StatusOr<const Value*> Require(absl::string_view name, absl::string_view example) const;
  // This table's entries but those named, as attributes of an op, a quantizer or an optimizer.
  absl::StatusOr<Settings> SettingsExcept(const Names& names) const;

  // Each reads a key of this table, and leaves `into` as it is if the key is absent.
  absl::Status Read(absl::string_view name, bool& into) const;
  absl::Status Read(absl::string_view name, int64_t& into, int64_t least, int64_t most) const;
  absl::Status Read(absl::string_view name, double& into) const;
  absl::Status Read(absl::string_view name, std::string& into) const;
  absl::Status Read(absl::string_view name, std::string& into, const Names& choices) const;
  absl::Status Read(absl::string_view name, Names& into) const;
  absl::Status Read(absl::string_view name, std::vector<int64_t>& into, int64_t least) const;

  absl::StatusOr<int64_t> AsWhole(int64_t least, int64_t most) const;
  absl::StatusOr<double> AsNumber() const;
  // Spelt as in `choices`, whatever its case.
  absl::StatusOr<std::string> AsChoice(const Names& choices) const;
  // Relative to the file that it was written in.
  absl::StatusOr<std::filesystem::path> AsPath() const;
  // The items of a list; any other value stands for a list of one.
  std::vector<const Value*> AsList() const;
};

}  // namespace qparity::scenario
