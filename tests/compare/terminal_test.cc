#include "compare/judge/text/terminal.h"
#include "engine/core/text.h"

#include <gtest/gtest.h>

namespace qparity {
namespace {

TEST(Terminal, PaintsOnlyInColour) {
  EXPECT_EQ(Terminal{}.Paint(Style::kBad, "no"), "no");
  const std::string painted = Terminal{.color = true}.Paint(Style::kBad, "né");
  EXPECT_EQ(painted, "\x1b[31mné\x1b[0m");
  EXPECT_EQ(DisplayWidth(painted), 2);
}

// The widths are those of Unicode's annex 11.
TEST(Terminal, CountsColumnsAndNotCharacters) {
  EXPECT_EQ(DisplayWidth("卷积1"), 5);
  EXPECT_EQ(DisplayWidth("ne\u0301"), 2);
  EXPECT_EQ(DisplayWidth("a\xff"), 2);
  EXPECT_EQ(Padded("卷积", 6), "卷积  ");
  EXPECT_EQ(CutToWidth("卷积1", 3), "卷");
  EXPECT_EQ(CutToWidth("ne\u0301x", 2), "ne\u0301");
  EXPECT_EQ(Wrap("卷积 卷积 x", 8), "卷积\n卷积 x");
}

TEST(Terminal, WrapsAtSpacesAndKeepsWordsWhole) {
  EXPECT_EQ(Wrap("one two three a/very/long/path x", 10, 2),
            "one two\n  three\n  a/very/long/path\n  x");
  EXPECT_EQ(Wrap("a  b\n\nc", 10, 1), "a  b\n\n c");
}

TEST(Terminal, QuotesWhatAShellWouldSplit) {
  EXPECT_EQ(ShellWord("runs/lenet-1"), "runs/lenet-1");
  EXPECT_EQ(ShellWord("it's here"), R"('it'\''s here')");
  EXPECT_EQ(ShellWord(""), "''");
}

TEST(ProgressBar, ShowsTheShareAndTheTimeLeftAndFits) {
  EXPECT_EQ(ProgressLine("x", 1, 4, 30, "loss 1", 48), "x [###.........] 1/4  1m30s left  loss 1");
  EXPECT_EQ(ProgressLine("éééé", 0, 0, 0, "", 3), "éé");
}

TEST(ProgressBar, IsErasedOnATerminalAndQuietInAShortLog) {
  const auto drawn = [](const Terminal& terminal) {
    ::testing::internal::CaptureStderr();
    ProgressBar("x", 2, terminal).Update(2);
    return ::testing::internal::GetCapturedStderr();
  };
  EXPECT_EQ(drawn({.interactive = true, .width = 20}), "\rx [#####] 2/2\x1b[K\r\x1b[K");
  EXPECT_EQ(drawn({}), "");
}

}  // namespace
}  // namespace qparity
