#include "compare/judge/text/ci_formats.h"

#include <pugixml.hpp>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "engine/core/text.h"
#include "qparity/compare.h"

namespace qparity {
namespace {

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
  return absl::StrReplaceAll(ValidText(text), {{"%", "%25"}, {"\n", "%0A"}});
}

std::string CommandProperty(absl::string_view text) {
  return absl::StrReplaceAll(CommandData(text), {{":", "%3A"}, {",", "%2C"}});
}

}  // namespace

std::string JUnitXml(const std::vector<CheckedCase>& cases) {
  const auto set = [](pugi::xml_node node, const char* name, absl::string_view text) {
    node.append_attribute(name) = ValidText(text).c_str();
  };
  pugi::xml_document document;
  set(document.append_child(pugi::node_declaration), "version", "1.0");
  set(document.first_child(), "encoding", "UTF-8");
  pugi::xml_node suite = document.append_child("testsuites").append_child("testsuite");
  int failures = 0;
  int errors = 0;
  double seconds = 0;
  for (const CheckedCase& each : cases) {
    seconds += each.seconds;
    pugi::xml_node test = suite.append_child("testcase");
    set(test, "classname", "qparity");
    set(test, "name", Printable(each.name));
    set(test, "file", Printable(each.file));
    set(test, "time", absl::StrFormat("%.3f", each.seconds));
    pugi::xml_node result = test.append_child("system-out");
    result.text() = ValidText(Body(each)).c_str();
    if (Is(each, Outcome::kAgree)) continue;
    const bool diverged = Is(each, Outcome::kDiverge);
    ++(diverged ? failures : errors);
    result.set_name(diverged ? "failure" : "error");
    set(result, "message", Title(each));
  }
  set(suite, "name", "qparity");
  set(suite, "tests", absl::StrCat(cases.size()));
  set(suite, "failures", absl::StrCat(failures));
  set(suite, "errors", absl::StrCat(errors));
  set(suite, "time", absl::StrFormat("%.3f", seconds));
  std::ostringstream xml;
  document.save(xml, "  ");
  return xml.str();
}

std::string GitHubAnnotation(const CheckedCase& checked) {
  if (Is(checked, Outcome::kAgree)) return "";
  return absl::StrCat("::error file=", CommandProperty(checked.file),
                      ",title=", CommandProperty(absl::StrCat(checked.name, ": ", Title(checked))),
                      "::", CommandData(Body(checked)), "\n");
}

}  // namespace qparity
