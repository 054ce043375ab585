#include "engine/onnx/training.h"

#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity::onnx {
namespace {

bool IsListed(const std::vector<std::string>& patterns, const std::string& name) {
  return absl::c_any_of(patterns,
                        [&](const std::string& pattern) { return MatchesPattern(pattern, name); });
}

}  // namespace

std::string Itemized(const std::vector<std::string>& lines) {
  constexpr size_t kMostShown = 12;
  std::string text;
  for (size_t i = 0; i < std::min(lines.size(), kMostShown); ++i) {
    absl::StrAppend(&text, "\n  ", lines[i]);
  }
  if (lines.size() > kMostShown)
    absl::StrAppend(&text, "\n  and ", lines.size() - kMostShown, " more");
  return text;
}

bool Training::IsListedAsBuffer(const std::string& name) const {
  return IsListed(options_.buffers, name);
}

bool Training::Trains(const Origin& origin, Origin::Trains answer) {
  if (origin.name.empty()) return false;
  asked_.insert(origin.name);
  if (IsListedAsBuffer(origin.name)) return false;
  // A pattern settles only what is open. A whole name also overrules.
  if (absl::c_linear_search(options_.parameters, origin.name)) return true;
  if (!origin.flaw.empty()) {
    Refuse(absl::StrCat(Printable(origin.name), " ", origin.flaw,
                        "; or name it in [model], in `parameters` ",
                        "to train it as it is stored, or in `buffers`"));
    return true;
  }
  if (answer == Origin::Trains::kYes || answer == Origin::Trains::kNo)
    return answer == Origin::Trains::kYes;
  if (IsListed(options_.parameters, origin.name)) return true;
  unknown_.emplace(origin.name, place_);
  return false;
}

void Training::Refuse(const std::string& reason) {
  std::string line = absl::StrCat(place_, ": ", reason);
  if (refusals_.empty() || refusals_.back() != line) refusals_.push_back(std::move(line));
}

absl::Status Training::CheckPatterns(std::vector<std::string> names) const {
  names.insert(names.end(), asked_.begin(), asked_.end());
  for (const auto& [key, patterns] :
       {std::pair("parameters", options_.parameters), std::pair("buffers", options_.buffers)}) {
    for (const std::string& pattern : patterns) {
      const auto matches = [&](const std::string& name) { return MatchesPattern(pattern, name); };
      if (absl::c_any_of(names, matches)) continue;
      return BadInput("no stored tensor matches \"", Printable(pattern), "\" in `", key, "`; ",
                      Suggestion(pattern, names));
    }
  }
  return absl::OkStatus();
}

absl::Status Training::Check() const {
  if (!wanted() || (unknown_.empty() && refusals_.empty())) return absl::OkStatus();
  std::vector<std::string> lines;
  lines.reserve(unknown_.size());
  for (const auto& [name, place] : unknown_) {
    lines.push_back(absl::StrCat("\"", Printable(name), "\", which ", place, " reads"));
  }
  std::string message;
  if (!lines.empty()) {
    message = absl::StrCat(
        "it does not say whether these train; list each in [model], in `parameters` if it does ",
        "and in `buffers` if not:", Itemized(lines), refusals_.empty() ? "" : "\n");
  }
  if (refusals_.empty()) return BadInput(message);
  return BadInput(message,
                  "these might train unlike the model that was exported:", Itemized(refusals_));
}

}  // namespace qparity::onnx
