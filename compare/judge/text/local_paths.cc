#include "compare/judge/text/local_paths.h"

#include <climits>
#include <filesystem>

#include "absl/strings/match.h"

namespace qparity {
namespace {

// The length of the folders in front of the absolute path that `text` starts with; 0 if it is none.
size_t FoldersInFront(absl::string_view text) {
  std::error_code ignored;
  const std::string here = (std::filesystem::current_path(ignored) / "").string();
  if (here.size() > 1 && absl::StartsWith(text, here) && text.size() > here.size()) {
    return here.size();
  }
  // Python divides with it, and C++ begins a comment.
  if (absl::StartsWith(text, "//")) return 0;
  size_t length = 0;
  // The last name stays, even if a slash follows it.
  for (size_t end = text.find('/', 1);
       end < PATH_MAX && end + 1 < text.size() &&
       std::filesystem::is_directory(std::string(text.substr(0, end)), ignored);
       end = text.find('/', end + 1)) {
    length = end + 1;
  }
  return length;
}

}  // namespace

std::string WithoutLocalPaths(absl::string_view text) {
  std::string result;
  for (size_t i = 0; i < text.size(); ++i) {
    const bool starts_word = i == 0 || absl::StrContains(" \n\"'(=", text[i - 1]);
    if (starts_word && text[i] == '/') i += FoldersInFront(text.substr(i));
    result += text[i];
  }
  return result;
}

Verdict WithoutLocalPaths(Verdict verdict) {
  const auto shorten = [](std::string& text) { text = WithoutLocalPaths(text); };
  // Two dumps of one side go by their paths, whose last names are often the same.
  const Both<std::string> sides = verdict.sides;
  for (std::string& side : verdict.sides) shorten(side);
  if (verdict.sides[0] == verdict.sides[1]) {
    verdict.sides = {"first " + verdict.sides[0], "second " + verdict.sides[1]};
  }
  shorten(verdict.reason);
  for (std::string& note : verdict.notes) shorten(note);
  const auto shorten_finding = [&](Finding& finding) {
    if (const std::string side = finding.side; side == sides[0] || side == sides[1]) {
      finding.side = side.empty() ? side : verdict.sides[side == sides[0] ? 0 : 1];
    }
    for (std::string* text : {&finding.detail, &finding.side_reason, &finding.explanation,
                              &finding.pass_reason, &finding.call.code, &finding.other_call.code}) {
      shorten(*text);
    }
  };
  if (verdict.first) shorten_finding(*verdict.first);
  for (Finding& finding : verdict.later) shorten_finding(finding);
  return verdict;
}

}  // namespace qparity
