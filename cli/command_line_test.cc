#include <random>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "cli/byte_size.h"
#include "cli/count.h"
#include "cli/subcommand.h"
#include "cli/terminal.h"
#include "common/status_testing.h"

ABSL_FLAG(loraplex::ByteSize, size, {2048}, "How much memory the test may take.");
ABSL_FLAG(bool, loud, false, "A switch.");
ABSL_FLAG(loraplex::Words, many_words, {}, "Several values.");
ABSL_FLAG(int, foreign, 0, "Another subcommand's flag.");

namespace loraplex {
namespace {

using Lines = std::vector<std::string>;

int64_t Bytes(std::string_view text) {
  ByteSize size;
  std::string error;
  return AbslParseFlag(text, &size, &error) ? size.bytes : -1;
}

TEST(ByteSizeTest, ParsesBytesAndBinaryUnits) {
  EXPECT_EQ(Bytes("0"), 0);
  EXPECT_EQ(Bytes("9223372036854775807"), INT64_MAX);
  EXPECT_EQ(Bytes("3KiB"), 3072);
  EXPECT_EQ(Bytes("512MiB"), 536870912);
  EXPECT_EQ(Bytes("4.5GiB"), 4831838208);
  for (const char* text : {"", "GiB", "-1", "-1KiB", "1.5", "1GB", "1gib", "1 GiB", "1e3",
                           "1.2.3MiB", "nanGiB", "9223372036854775808", "8589934592GiB"}) {
    EXPECT_EQ(Bytes(text), -1) << text;
  }
  EXPECT_EQ(AbslUnparseFlag(ByteSize{int64_t{4} << 30}), "4GiB");
  EXPECT_EQ(AbslUnparseFlag(ByteSize{1536}), "1536");
}

TEST(TerminalTest, EscapesWhatCouldCommandATerminal) {
  EXPECT_EQ(EscapeControls("a\x1b[2J\r\b\x7f\u009b\xff"), R"(a\x1b[2J\x0d\x08\x7f\u009b\xff)");
  EXPECT_EQ(EscapeControls("\xe2\x80\xae"), R"(\u202e)");
  EXPECT_EQ(EscapeControls(std::string("\0\xe4\xbd", 3)), R"(\x00\xe4\xbd)");
  EXPECT_EQ(EscapeControls("é\t你\n👩‍🚀"), "é\t你\n👩‍🚀");
  EXPECT_EQ(Quoted(std::string(1000, 'x')), '"' + std::string(60, 'x') + "...\"");
}

TEST(TerminalTest, WrapsByDisplayWidth) {
  EXPECT_EQ(Wrap("one two three", 7), (Lines{"one two", "three"}));
  EXPECT_EQ(Wrap("unbreakable x", 5), (Lines{"unbre", "akabl", "e x"}));
  EXPECT_EQ(Wrap("a\n\n  indented", 6), (Lines{"a", "", "  inde", "nted"}));
  EXPECT_EQ(Wrap("你好世界😀", 5), (Lines{"你好", "世界", "😀"}));
  EXPECT_EQ(Wrap("ae\u0301b", 2), (Lines{"ae\u0301", "b"}));
  EXPECT_EQ(Wrap("", 5), Lines{""});
}

TEST(TerminalTest, WrappingLosesOnlyWhitespace) {
  const Lines pieces = {"a", "word", " ", "  ", "\n", "\t", "你", "😀", "\u0301", "\x1b", "\xff"};
  const auto visible = [](std::string_view text) {
    return absl::StrReplaceAll(text, {{" ", ""}, {"\n", ""}, {"\t", ""}});
  };
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 500; ++trial) {
    std::string text;
    for (int count = 0; count < 30; ++count) text += pieces[random() % pieces.size()];
    const Lines lines = Wrap(text, 2 + trial % 20);
    EXPECT_EQ(visible(absl::StrJoin(lines, "")), visible(EscapeControls(text)));
  }
}

TEST(TerminalTest, AlignsColumns) {
  const Column columns[] = {{"left", "你好 is hello in Chinese"}, {"right", "a\nb\nc"}, {"x", "y"}};
  EXPECT_EQ(SideBySide(columns, 36),
            "left             │ right\n"
            "─────────────────┼─────────────────\n"
            "你好 is hello in │ a\n"
            "Chinese          │ b\n"
            "                 │ c\n"
            "\n"
            "x\n"
            "────────────────\n"
            "y\n");
}

Subcommand Example() {
  return {.name = "try",
          .usage = "[flags] TEXT",
          .summary = "Tries.",
          .flags = FlagList(FLAGS_size, FLAGS_loud),
          .max_operands = 1};
}

absl::StatusOr<Invocation> Parse(const std::vector<std::string_view>& arguments) {
  return ParseArguments(Example(), arguments);
}

TEST(SubcommandTest, ParsesEveryFormOfFlag) {
  ASSERT_OK_AND_ASSIGN(Invocation invocation, Parse({"--loud", "text", "--size", "1KiB"}));
  EXPECT_EQ(invocation.operands.at(0), "text");
  EXPECT_TRUE(absl::GetFlag(FLAGS_loud));
  EXPECT_EQ(absl::GetFlag(FLAGS_size).bytes, 1024);

  ASSERT_OK_AND_ASSIGN(invocation, Parse({"--noloud", "--size=7", "--", "--help"}));
  EXPECT_EQ(invocation.operands.at(0), "--help");
  EXPECT_FALSE(invocation.help);
  EXPECT_FALSE(absl::GetFlag(FLAGS_loud));
  EXPECT_EQ(absl::GetFlag(FLAGS_size).bytes, 7);
}

TEST(SubcommandTest, NamesWhatIsWrong) {
  const auto error = [](const std::vector<std::string_view>& arguments) {
    return std::string(Parse(arguments).status().message());
  };
  EXPECT_EQ(error({"--foreign=1"}), R"(unknown flag "--foreign")");
  EXPECT_EQ(error({"--nosize"}), R"(unknown flag "--nosize" (did you mean --size?))");
  EXPECT_EQ(error({"--size", "--loud"}), "--size needs a value");
  EXPECT_EQ(error({"--loud=maybe"}), R"(bad value "maybe" for --loud)");
  EXPECT_EQ(error({"--size=1GB"}),
            R"(bad value "1GB" for --size: expected bytes, or a number with KiB, MiB or GiB)");
  EXPECT_EQ(error({"one", "two"}), R"(unexpected argument "two")");
}

TEST(SubcommandTest, FollowsTheFirstRuleForAForeignFlag) {
  using enum ForeignFlag::Effect;
  using enum ForeignFlag::Takes;
  const ForeignFlag rules[] = {{kTranslated, kOne, "--room -r", "small", "size=5"},
                               {kUnneeded, kOne, "--room", "auto"},
                               {kTranslated, kNothing, "--be-loud", "", "loud"},
                               {kUnneeded, kOne, "--tuning"},
                               {kRefused, kOne, "--magic", "", "there is none"}};
  const Subcommand command{.flags = FlagList(FLAGS_size, FLAGS_loud, FLAGS_many_words),
                           .foreign_flags = rules};
  const auto parse = [&](const std::vector<std::string_view>& arguments) {
    return ParseArguments(command, arguments);
  };
  ASSERT_OK_AND_ASSIGN(const Invocation invocation,
                       parse({"--be_loud", "--many-words", "a", "", "-b", "-r", "small",
                              "--room=auto", "--tuning.level", "3", "--many_words=c"}));
  EXPECT_EQ(absl::GetFlag(FLAGS_many_words).values, (Lines{"a", "", "-b", "c"}));
  EXPECT_EQ(absl::GetFlag(FLAGS_size).bytes, 5);
  EXPECT_TRUE(absl::GetFlag(FLAGS_loud));
  EXPECT_THAT(invocation.unneeded, testing::ElementsAre("--room", "--tuning.level"));
  EXPECT_THAT(invocation.given, testing::ElementsAre("loud", "many_words", "size"));
  ASSERT_OK(parse({"--no-be-loud"}).status());
  EXPECT_FALSE(absl::GetFlag(FLAGS_loud));
  EXPECT_EQ(parse({"--room", "large", "--magic", "1", "--be-lod"}).status().message(),
            R"(--room is supported only as small or auto, not "large"; )"
            R"("--magic" is not supported (there is none); )"
            R"x(unknown flag "--be-lod" (did you mean --be-loud?))x");
}

TEST(CountTest, TakesDecimalAndBinaryUnits) {
  EXPECT_EQ(ParseCount("4096"), 4096);
  EXPECT_EQ(ParseCount("25.6k"), 25600);
  EXPECT_EQ(ParseCount("32K"), 32768);
  EXPECT_EQ(ParseCount("1m"), 1000000);
  EXPECT_EQ(ParseCount("1M"), 1048576);
  for (const char* text : {"", "k", "-1", "1.5", "1.5K", "1e3", "1.2.3k", "2048M", "1 k"}) {
    EXPECT_EQ(ParseCount(text), std::nullopt) << text;
  }
}

TEST(SubcommandTest, HelpListsOnlyItsOwnFlags) {
  EXPECT_EQ(HelpText(Example(), 48),
            "Usage: loraplex try [flags] TEXT\n\nTries.\n\n"
            "  --size  How much memory the test may take.\n"
            "          Default: 2KiB.\n"
            "  --loud  A switch.\n");
}

}  // namespace
}  // namespace loraplex
