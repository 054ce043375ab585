#include "scenario/toml.h"

// toml++ asserts what a header such as [.a] breaks, though it goes on to report the mistake. With
// NDEBUG it would have the compiler assume that instead.
#pragma push_macro("NDEBUG")
#undef NDEBUG
#define TOML_ASSERT(condition) static_assert(true)
#include <toml++/toml.h>
#pragma pop_macro("NDEBUG")

#include <algorithm>
#include <sstream>
#include <utility>

#include "absl/strings/match.h"
#include "absl/types/span.h"
#include "engine/core/overloaded.h"

namespace qparity::scenario {
namespace {

constexpr int kDeepestNesting = 32;

absl::Status Convert(const toml::node& node, int depth, Value& value) {
  if (depth > kDeepestNesting) {
    return value.Error("nesting is over the limit of ", kDeepestNesting, " levels; flatten it");
  }
  const auto add = [&](std::string key, const toml::source_region& source, const toml::node& item) {
    value.items.push_back(
        {.key = std::move(key), .file = value.file, .line = static_cast<int>(source.begin.line)});
    return Convert(item, depth + 1, value.items.back());
  };
  if (const toml::table* table = node.as_table()) {
    std::vector<std::pair<const toml::key*, const toml::node*>> entries;
    for (const auto& entry : *table) entries.emplace_back(&entry.first, &entry.second);
    std::sort(entries.begin(), entries.end(), [](const auto& a, const auto& b) {
      return a.first->source().begin < b.first->source().begin;
    });
    for (const auto& [key, item] : entries) {
      QP_RETURN_IF_ERROR(add(std::string(key->str()), key->source(), *item));
    }
  } else if (const toml::array* list = node.as_array()) {
    value.content = Value::List{};
    for (const toml::node& item : *list) QP_RETURN_IF_ERROR(add(value.key, item.source(), item));
  } else if (const auto* text = node.as_string()) {
    value.content = text->get();
  } else if (const auto* whole = node.as_integer()) {
    value.content = whole->get();
  } else if (const auto* real = node.as_floating_point()) {
    value.content = real->get();
  } else if (const auto* flag = node.as_boolean()) {
    value.content = flag->get();
  } else {
    return value.Error(value.key, " is a date or a time; put it in quotes if it is a name");
  }
  return absl::OkStatus();
}

// The length of the comment or the string that `text` starts with, or else 1.
size_t TokenLength(absl::string_view text) {
  const char first = text[0];
  if (first == '#') return std::min(text.find('\n'), text.size());
  if (first != '"' && first != '\'') return 1;
  const std::string triple(3, first);
  const absl::string_view quote = text.substr(0, absl::StartsWith(text, triple) ? 3 : 1);
  size_t at = quote.size();
  while (at < text.size() && !absl::StartsWith(text.substr(at), quote)) {
    at += first == '"' && text[at] == '\\' ? 2 : 1;
  }
  // Quotes just before the closing three belong to the string.
  const size_t end = quote.size() == 1 ? at + 1 : text.find_first_not_of(first, at);
  return std::min(end, text.size());
}

// toml++ recurses once for each part of a dotted key, and sets no limit of its own on them.
absl::Status CheckKeyLengths(absl::string_view text, Value place) {
  int dots = 0;
  for (size_t at = 0; at < text.size(); at += TokenLength(text.substr(at))) {
    if (text[at] == '\n' || text[at] == ',' || text[at] == '=') dots = 0;
    if (text[at] != '.' || ++dots < kDeepestNesting) continue;
    place.line += static_cast<int>(std::count(text.begin(), text.begin() + at, '\n'));
    return place.Error("a key is over the limit of ", kDeepestNesting, " parts; shorten it");
  }
  return absl::OkStatus();
}

const char* MendFor(absl::string_view complaint) {
  constexpr std::pair<const char*, const char*> kFixes[] = {
      {"utf-8", "save the file as UTF-8"},
      {"after '\\r'", "save the file with LF or CRLF line endings"},
      {"expected space or tab", "replace that character by a plain space"},
      {"saw '`'", "remove the ``` lines around the scenario"},
      {"redefine", "give each key and table once"},
      {"escape sequence", "write paths with / or in 'single quotes'"},
      {"inline table", "keep each { ... } on one line, with commas only between its entries"},
      {"parsing array", "put commas between a list's items, and close it with ]"},
      {"parsing string", "close the quotes"},
      {"parsing key", "write each setting as key = value"},
      {"table header", "write a table's name as [name]"}};
  for (const auto& [sign, fix] : kFixes) {
    if (absl::StrContains(complaint, sign)) return fix;
  }
  return "write words in \"straight quotes\", numbers as 12 or 0.5, and switches as true or false";
}

// Appends `value` to a list, with its tables inline, so that a layer takes one line.
void Append(const Value& value, toml::array& list);

toml::table TableOf(absl::Span<const Value> entries) {
  toml::table table;
  for (const Value& entry : entries) {
    toml::array one;
    Append(entry, one);
    table.insert(entry.key, std::move(one[0]));
  }
  return table;
}

void Append(const Value& value, toml::array& list) {
  std::visit(Overloaded{[&](Value::List /*list*/) {
                          toml::array& items = list.emplace_back<toml::array>();
                          for (const Value& item : value.items) Append(item, items);
                        },
                        [&](Value::Table /*table*/) {
                          list.emplace_back<toml::table>(TableOf(value.items)).is_inline(true);
                        },
                        [&](const auto& plain) { list.push_back(plain); }},
             value.content);
}

}  // namespace

absl::StatusOr<Value> ParseToml(const std::string& text, const std::filesystem::path& path) {
  Value root{.key = "the scenario", .file = std::make_shared<const std::filesystem::path>(path)};
  if (absl::StrContains(text, '\0')) {
    return root.Error("this is UTF-16 or a binary file; give a TOML file saved as UTF-8");
  }
  QP_RETURN_IF_ERROR(CheckKeyLengths(text, root));
  try {
    QP_RETURN_IF_ERROR(Convert(toml::parse(std::string_view(text)), 0, root));
  } catch (const toml::parse_error& error) {
    root.line = static_cast<int>(error.source().begin.line);
    const std::string complaint(error.description());
    return root.Error("not valid TOML (", complaint, "); ", MendFor(complaint));
  }
  return root;
}

std::string TomlText(const Value& table) {
  // toml++ sorts a table's keys. Given one entry at a time, it keeps the order of the sections.
  std::ostringstream plain;
  std::ostringstream sections;
  for (const Value& entry : table.items) {
    toml::table one = TableOf({&entry, 1});
    toml::table* section = one[entry.key].as_table();
    if (section != nullptr) section->is_inline(false);
    (section != nullptr ? sections << "\n" : plain)
        << toml::toml_formatter(one, toml::format_flags::allow_unicode_strings |
                                         toml::format_flags::indent_array_elements)
        << "\n";
  }
  return plain.str() + sections.str();
}

}  // namespace qparity::scenario
