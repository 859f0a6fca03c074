// tests/parity/test_tokenizer.py compares whole texts with the `tokenizers` library. These tests
// cover streaming and refusals.

#include <filesystem>
#include <fstream>
#include <memory>
#include <random>
#include <string>
#include <tuple>
#include <vector>

#include "absl/strings/str_join.h"
#include "common/status_testing.h"
#include "server/text/output_decoder.h"
#include "server/text/tokenizer.h"
#include "server/text/unicode.h"

namespace loraplex {
namespace {

using ::testing::ElementsAre;

// "€" is the bytes E2 82 AC. The two vocabularies give the same meaning to each id.
enum Id { kA, kB, kSpaceA, kAb, kNewline, kE2, k82, kAc, kEnd, kMissing };

constexpr std::string_view kByteLevel = R"({
  "added_tokens": [{"id": 8, "content": "</s>", "special": true}],
  "pre_tokenizer": {"type": "ByteLevel"},
  "decoder": {"type": "ByteLevel"},
  "model": {"type": "BPE", "merges": ["a b"],
            "vocab": {"a": 0, "b": 1, "Ġa": 2, "ab": 3, "Ċ": 4, "â": 5, "Ĥ": 6, "¬": 7}}})";

// As in early Llama files, the special token is normalized.
constexpr std::string_view kByteFallback = R"({
  "added_tokens": [{"id": 8, "content": "</s>", "special": true, "normalized": true}],
  "normalizer": {"type": "Prepend", "prepend": "▁"},
  "decoder": {"type": "Sequence", "decoders": [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
    {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
  "model": {"type": "BPE", "merges": [["a", "b"]], "byte_fallback": true, "vocab":
    {"a": 0, "b": 1, "▁a": 2, "ab": 3, "<0x0A>": 4, "<0xE2>": 5, "<0x82>": 6, "<0xAC>": 7}}})";

absl::StatusOr<std::unique_ptr<const Tokenizer>> Load(std::string_view document) {
  const std::filesystem::path folder = testing::TempDir();
  std::ofstream(folder / "tokenizer.json") << document;
  return Tokenizer::Load(folder);
}

// What each Push returns, then Finish. A piece that comes with a stop ends in "|".
std::vector<std::string> Stream(const Tokenizer& tokenizer, const std::vector<int32_t>& ids,
                                const std::vector<std::string>& stops = {},
                                bool starts_text = false) {
  OutputDecoder decoder(tokenizer, stops, starts_text);
  std::vector<std::string> pieces;
  for (size_t i = 0; i <= ids.size(); ++i) {
    const bool was_stopped = decoder.stopped();
    pieces.push_back(i < ids.size() ? decoder.Push(ids[i]) : decoder.Finish());
    if (decoder.stopped() != was_stopped) pieces.back() += "|";
  }
  return pieces;
}

TEST(OutputDecoder, YieldsWholeCharacters) {
  ASSERT_OK_AND_ASSIGN(const auto tokenizer, Load(kByteLevel));
  EXPECT_THAT(Stream(*tokenizer, {kA, kE2, k82, kAc}), ElementsAre("a", "", "", "€", ""));
  EXPECT_THAT(Stream(*tokenizer, {kAc, kE2, k82, kA}), ElementsAre("�", "", "", "�a", ""));
  EXPECT_THAT(Stream(*tokenizer, {kE2, k82}), ElementsAre("", "", "�"));
}

TEST(OutputDecoder, JudgesARunOfFallbackBytesAsAWhole) {
  ASSERT_OK_AND_ASSIGN(const auto tokenizer, Load(kByteFallback));
  EXPECT_THAT(Stream(*tokenizer, {kE2, k82, kAc, kA}), ElementsAre("", "", "", "€a", ""));
  EXPECT_THAT(Stream(*tokenizer, {kNewline, kE2, k82}), ElementsAre("", "", "", "���"));
}

TEST(OutputDecoder, KeepsTheLeadingSpaceThatAWholeTextLoses) {
  ASSERT_OK_AND_ASSIGN(const auto tokenizer, Load(kByteFallback));
  EXPECT_THAT(Stream(*tokenizer, {kSpaceA, kSpaceA}), ElementsAre(" a", " a", ""));
  EXPECT_EQ(tokenizer->Decode(std::vector<int32_t>{kSpaceA, kSpaceA}, true), "a a");
}

TEST(OutputDecoder, DecodesAnAnswerThatStartsATextAsAWholeText) {
  ASSERT_OK_AND_ASSIGN(const auto tokenizer, Load(kByteFallback));
  OutputDecoder decoder(*tokenizer, {}, /*starts_text=*/true);
  EXPECT_EQ(decoder.Push(kEnd), "");
  EXPECT_EQ(decoder.Push(kSpaceA), "a");
  EXPECT_EQ(decoder.Push(kSpaceA), " a");
}

TEST(OutputDecoder, NoStopStringSeesTheSpaceThatAWholeTextLoses) {
  ASSERT_OK_AND_ASSIGN(const auto tokenizer, Load(kByteFallback));
  const auto answer = [&](const std::vector<int32_t>& ids, const std::vector<std::string>& stops) {
    return Stream(*tokenizer, ids, stops, /*starts_text=*/true);
  };
  EXPECT_THAT(answer({kSpaceA, kSpaceA, kSpaceA}, {" "}), ElementsAre("a", "|", "", ""));
  EXPECT_THAT(answer({kSpaceA, kB}, {" ab"}), ElementsAre("a", "b", ""));
  EXPECT_THAT(answer({kSpaceA, kSpaceA}, {"ab"}), ElementsAre("", "a ", "a"));
  EXPECT_THAT(answer({kEnd, kSpaceA, kSpaceA}, {"</s>b", " "}), ElementsAre("", "a", "|", ""));
  EXPECT_THAT(Stream(*tokenizer, {kSpaceA}, {" "}), ElementsAre("|", ""));
}

TEST(OutputDecoder, NoStopStringSeesALostSpaceThatIsAFallbackByte) {
  constexpr int32_t kSpace = kNewline;
  std::string document(kByteFallback);
  document.replace(document.find("<0x0A>"), 6, "<0x20>");
  ASSERT_OK_AND_ASSIGN(const auto tokenizer, Load(document));
  const auto answer = [&](const std::vector<int32_t>& ids) {
    return Stream(*tokenizer, ids, {" "}, /*starts_text=*/true);
  };
  EXPECT_THAT(answer({kSpace}), ElementsAre("", ""));
  EXPECT_THAT(answer({kSpace, kA, kSpace}), ElementsAre("", "a", "|", ""));
  EXPECT_THAT(answer({kSpace, kSpace}), ElementsAre("", "|", ""));
}

TEST(OutputDecoder, StopsAtASpecialTokenOnlyForAStopStringThatSpellsAllOfIt) {
  ASSERT_OK_AND_ASSIGN(const auto tokenizer, Load(kByteFallback));
  EXPECT_THAT(Stream(*tokenizer, {kA, kEnd, kB}, {"</s>"}), ElementsAre("a", "|", "", ""));
  EXPECT_THAT(Stream(*tokenizer, {kA, kEnd, kB}, {"s>"}), ElementsAre("a", "", "b", ""));
  EXPECT_THAT(Stream(*tokenizer, {kA, kEnd, kA, kEnd, kB}, {"s", "a</s>b"}),
              ElementsAre("", "", "a", "", "|", ""));
  EXPECT_THAT(Stream(*tokenizer, {kA, kEnd}, {"a</s>b"}), ElementsAre("", "", "a"));
}

class EitherVocabulary : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    ASSERT_OK_AND_ASSIGN(tokenizer, Load(GetParam() ? kByteLevel : kByteFallback));
  }

  std::unique_ptr<const Tokenizer> tokenizer;
};

INSTANTIATE_TEST_SUITE_P(OutputDecoder, EitherVocabulary, testing::Bool());

TEST_P(EitherVocabulary, SkipsSpecialAndUnknownIds) {
  EXPECT_EQ(absl::StrJoin(Stream(*tokenizer, {kE2, kEnd, k82, kMissing, -1, kAc}), ""), "€");
}

TEST_P(EitherVocabulary, HoldsBackOnlyWhatMayBeginAStopString) {
  EXPECT_THAT(Stream(*tokenizer, {kSpaceA, kA, kB, kB}, {"aba", ""}),
              ElementsAre(" ", "a", "", "abb", ""));
  EXPECT_THAT(Stream(*tokenizer, {kAb}, {"aba"}), ElementsAre("", "ab"));
}

TEST_P(EitherVocabulary, StopsAtTheTokenThatCompletesAStopString) {
  EXPECT_THAT(Stream(*tokenizer, {kA, kA, kAb, kA}, {"aab"}), ElementsAre("", "", "a|", "", ""));
  EXPECT_THAT(Stream(*tokenizer, {kSpaceA, kAb}, {"b", "aab"}), ElementsAre(" ", "|", ""));
  EXPECT_THAT(Stream(*tokenizer, {kA, kNewline}, {"\n"}), ElementsAre("a", "|", ""));
  EXPECT_THAT(Stream(*tokenizer, {kA, kE2, k82, kAc}, {"a€"}), ElementsAre("", "", "", "|", ""));
  EXPECT_THAT(Stream(*tokenizer, {kA, kE2}, {"�"}), ElementsAre("a", "", "|"));
}

TEST_P(EitherVocabulary, PiecesAddUpToTheDecodedTextBeforeItsFirstStop) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const std::vector<std::string> stops = {"aab", "b a", "\n\n", "€a"};
  for (int round = 0; round < 2000; ++round) {
    const std::string& stop = stops[round % stops.size()];
    std::vector<int32_t> ids = {kB};
    std::string expected = "b";
    while (ids.size() < 16 && expected.find(stop) == std::string::npos) {
      ids.push_back(random() % kEnd);
      expected = tokenizer->Decode(ids, true);
    }
    if (const size_t at = expected.find(stop); at != std::string::npos) {
      expected = expected.substr(0, at) + "|";
    }
    const std::vector<std::string> pieces = Stream(*tokenizer, ids, {stop});
    ASSERT_EQ(absl::StrJoin(pieces, ""), expected) << absl::StrJoin(ids, " ");
    for (const std::string& piece : pieces) ASSERT_TRUE(IsUtf8(piece));
  }
}

TEST(Tokenizer, RefusesTextThatIsNotUtf8) {
  ASSERT_OK_AND_ASSIGN(const auto tokenizer, Load(kByteLevel));
  for (const char* text : {"\xE2\x82", "a\xFF", "\xED\xA0\x80", "\xC0\x80"}) {
    EXPECT_THAT(tokenizer->Encode(text, true),
                FailsWith(absl::StatusCode::kInvalidArgument, "UTF-8"));
  }
}

TEST(Tokenizer, MaxTextBytesAdmitsTheLongestToken) {
  ASSERT_OK_AND_ASSIGN(const auto tokenizer, Load(kByteLevel));
  ASSERT_OK_AND_ASSIGN(const std::vector<int32_t> ids, tokenizer->Encode("</s></s>", true));
  EXPECT_THAT(ids, ElementsAre(kEnd, kEnd));
  EXPECT_EQ(tokenizer->MaxTextBytes(2), 8);
}

TEST(Tokenizer, AMissingFileIsNotFound) {
  EXPECT_THAT(Tokenizer::Load(testing::TempDir() + "/absent"),
              FailsWith(absl::StatusCode::kNotFound, "tokenizer.json"));
}

TEST(Tokenizer, RefusesByName) {
  const std::string pre_tokenizer = R"("pre_tokenizer": {"type": "ByteLevel"})";
  const std::string decoder = R"("decoder": {"type": "ByteLevel"})";
  const std::string bpe = R"("type": "BPE")";
  const auto split = [](const std::string& regex, const std::string& behavior = "Isolated") {
    return R"("pre_tokenizer": {"type": "Split", "pattern": {"Regex": ")" + regex +
           R"("}, "behavior": ")" + behavior + "\"}";
  };
  const std::vector<std::tuple<std::string, std::string, std::string>> edits = {
      {bpe, R"("type": "Unigram")", R"(tokenizer.json: model: type "Unigram")"},
      {bpe, R"("dropout": 0.1)", "dropout"},
      {bpe, R"("end_of_word_suffix": "</w>")", "end_of_word_suffix"},
      {R"("a b")", R"("b a")", R"(merge "b a")"},
      {R"("a b")", R"("ab")", R"(merge "ab")"},
      {R"("merges": ["a b"],)", "", "merges"},
      {R"("b": 1)", R"("b": 0)", "two tokens have the id 0"},
      {R"("b": 1)", R"("b": -1)", "-1 is not a token id"},
      {R"("b": 1)", R"("b": 4294967297)", "4294967297 is not a token id"},
      {R"("special": true)", R"("special": "yes")", "added_tokens: malformed"},
      {pre_tokenizer, R"("normalizer": {"type": "NFKC"})", R"(normalizer: type "NFKC")"},
      {pre_tokenizer, R"("normalizer": {"type": "Replace", "pattern": {"Regex": "a"}})", "Regex"},
      {pre_tokenizer, R"("pre_tokenizer": {"type": "Whitespace"})", "Whitespace"},
      {pre_tokenizer, R"("pre_tokenizer": {"type": "Digits", "roman": true})", "roman"},
      {pre_tokenizer, R"("pre_tokenizer": {"type": "Metaspace", "replacement": ""})",
       "replacement"},
      {pre_tokenizer, R"("pre_tokenizer": 7)", "pre_tokenizer: malformed"},
      {pre_tokenizer, R"("post_processor": {"type": "BertProcessing"})", "BertProcessing"},
      {pre_tokenizer, R"("version": "2.0")", "version"},
      {pre_tokenizer,
       R"("normalizer": {"type": "Prepend", "prepend": ")" + std::string(256, 'a') + "\"}",
       "lengthen a text more than 256 times"},
      {pre_tokenizer, split("a", "Contiguous"), "Contiguous"},
      {pre_tokenizer, split("(a"), "bad regex"},
      {pre_tokenizer, split("a*"), "empty text"},
      {pre_tokenizer, split(R"(\\p{Han})"), "p{Han}"},
      {pre_tokenizer, split("[a-z&&b]"), "&&"},
      {pre_tokenizer, split("a{1,3}+"), "}+"},
      {decoder, R"("decoder": null)", "decoder"},
      {decoder, R"("decoder": {"type": "WordPiece"})", "WordPiece"},
      {decoder,
       R"("decoder": {"type": "Sequence", "decoders": [{"type": "Fuse"}, {"type": "Replace"}]})",
       "Replace"},
      {"}}}", "", "not valid JSON"},
  };
  for (const auto& [from, to, cause] : edits) {
    std::string document(kByteLevel);
    document.replace(document.find(from), from.size(), to);
    EXPECT_THAT(Load(document).status(), FailsWith(absl::StatusCode::kInvalidArgument, cause))
        << to;
  }
}

}  // namespace
}  // namespace loraplex
