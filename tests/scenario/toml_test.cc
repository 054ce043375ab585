#include "scenario/toml.h"

#include <gmock/gmock.h>

#include "tests/support/status.h"

namespace qparity::scenario {
namespace {

std::string Rewritten(const std::string& text) {
  return TomlText(testing::Must(ParseToml(text, "a.toml")));
}

TEST(TomlText, KeepsTheOrderOfSectionsAndWritesNumbersShort) {
  EXPECT_EQ(
      Rewritten("[z]\nrate = 0.1\nbig = 1e30\nwhole = 2.0\n[a]\ny = -inf\n[[l]]\nx = [1]\n"),
      "l = [ { x = [ 1 ] } ]\n\n[z]\nbig = 1e+30\nrate = 0.1\nwhole = 2.0\n\n[a]\ny = -inf\n");
}

TEST(TomlText, AnyTextComesBackInAWeightsKeyAndAsAValue) {
  for (const std::string text : {"", " ", "a.b", "a\"b'c", "\\n", "\n[x]\n", "\t", "\r", "\x01\x7f",
                                 "卷积", "é = 1", "\u2028"}) {
    Value root;
    root.items = {{.items = {{.content = text, .key = text + "/weight"}}, .key = "weights"}};
    const Value read = testing::Must(ParseToml(TomlText(root), "a.toml"));
    const Value& entry = read.items.at(0).items.at(0);
    EXPECT_EQ(entry.key, text + "/weight");
    EXPECT_EQ(std::get<std::string>(entry.content), text);
  }
}

}  // namespace
}  // namespace qparity::scenario
