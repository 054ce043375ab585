#include "compare/text/ci_formats.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "compare/text/verdict_text.h"
#include "engine/core/text.h"

namespace qparity {
namespace {

// The bytes of the character that `text` starts with; 0 if it is not UTF-8, or XML forbids it.
size_t CharacterLength(absl::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length == 0) return lead == '\n' || !absl::ascii_iscntrl(lead) ? 1 : 0;
  if (length == 1 || length > std::min<size_t>(4, text.size())) return 0;
  uint32_t code = lead & (0x7FU >> length);
  for (const unsigned char byte : text.substr(1, length - 1)) {
    if (std::countl_one(byte) != 1) return 0;
    code = code << 6 | (byte & 0x3FU);
  }
  // A longer spelling than a character needs is not UTF-8.
  constexpr uint32_t kLeast[] = {0, 0, 0x80, 0x800, 0x10000};
  const bool allowed =
      code < 0xD800 || (code >= 0xE000 && code <= 0xFFFD) || (code >= 0x10000 && code <= 0x10FFFF);
  return allowed && code >= kLeast[length] ? length : 0;
}

// Names and paths may hold any bytes. Those that are not text become \xNN.
std::string AsText(absl::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const size_t length = CharacterLength(bytes);
    if (length == 0) absl::StrAppendFormat(&text, "\\x%02x", static_cast<unsigned char>(bytes[0]));
    absl::StrAppend(&text, bytes.substr(0, length));
    bytes.remove_prefix(std::max<size_t>(length, 1));
  }
  return text;
}

std::string Xml(absl::string_view text) {
  return absl::StrReplaceAll(AsText(text),
                             {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}});
}

std::string Title(const CheckedCase& checked) {
  return checked.verdict.ok() ? Headline(*checked.verdict) : "could not run";
}

std::string Body(const CheckedCase& checked) {
  return checked.verdict.ok() ? VerdictText(*checked.verdict)
                              : Printable(checked.verdict.status().message());
}

bool Is(const CheckedCase& checked, Outcome outcome) {
  return checked.verdict.ok() && checked.verdict->outcome == outcome;
}

std::string CommandData(absl::string_view text) {
  return absl::StrReplaceAll(AsText(text), {{"%", "%25"}, {"\n", "%0A"}});
}

std::string CommandProperty(absl::string_view text) {
  return absl::StrReplaceAll(CommandData(text), {{":", "%3A"}, {",", "%2C"}});
}

}  // namespace

std::string JUnitXml(const std::vector<CheckedCase>& cases) {
  int failures = 0;
  int errors = 0;
  double seconds = 0;
  std::string body;
  for (const CheckedCase& each : cases) {
    seconds += each.seconds;
    absl::StrAppendFormat(
        &body, "    <testcase classname=\"qparity\" name=\"%s\" file=\"%s\" time=\"%.3f\">\n",
        Xml(Printable(each.name)), Xml(Printable(each.file)), each.seconds);
    if (Is(each, Outcome::kAgree)) {
      absl::StrAppend(&body, "      <system-out>", Xml(Body(each)), "</system-out>\n");
    } else {
      const bool diverged = Is(each, Outcome::kDiverge);
      ++(diverged ? failures : errors);
      absl::StrAppendFormat(&body, "      <%1$s message=\"%2$s\">%3$s</%1$s>\n",
                            diverged ? "failure" : "error", Xml(Title(each)), Xml(Body(each)));
    }
    body += "    </testcase>\n";
  }
  return absl::StrFormat(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n  <testsuite name=\"qparity\" "
      "tests=\"%d\" failures=\"%d\" errors=\"%d\" time=\"%.3f\">\n%s  "
      "</testsuite>\n</testsuites>\n",
      cases.size(), failures, errors, seconds, body);
}

std::string GitHubAnnotation(const CheckedCase& checked) {
  if (Is(checked, Outcome::kAgree)) return "";
  return absl::StrCat("::error file=", CommandProperty(checked.file),
                      ",title=", CommandProperty(absl::StrCat(checked.name, ": ", Title(checked))),
                      "::", CommandData(Body(checked)), "\n");
}

}  // namespace qparity
