// What the load client reads and writes: traces, OpenAI's requests and streams, and reports.

#include <string>
#include <string_view>
#include <vector>

#include "common/json_file.h"
#include "common/status_testing.h"
#include "loadtest/html_report.h"
#include "loadtest/openai_protocol.h"
#include "loadtest/report.h"
#include "loadtest/trace.h"

namespace loraplex {
namespace {

constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;

TEST(TraceTest, ReadsWhatToolsWrite) {
  ASSERT_OK_AND_ASSIGN(
      const Trace trace,
      ParseTrace(
          "\xEF\xBB\xBF"
          R"({"prompt": "Grüß\ndich", "max_tokens": 5, "model": "sql", "user": 7})"
          "\r\n\r\n"
          R"({"prompt":null,"input_length":128.0,"output_length":64.0,"adapter":null})"
          "\n  \n"
          R"({"prompt": [1, 2], "extra_body": {"lora": []}})"
          "\n"
          R"({"custom_id": "a", "url": "/v1/chat/completions", "body": {"model": "m", )"
          R"("messages": [{"role": "user", "content": "hi"}], "max_completion_tokens": 9}})"));
  ASSERT_EQ(trace.entries.size(), 4);
  EXPECT_FALSE(trace.timed);
  EXPECT_EQ(trace.entries[0].request.text, "Grüß\ndich");
  EXPECT_EQ(trace.entries[0].request.adapter, "sql");
  EXPECT_EQ(trace.entries[1].prompt_tokens, 128);
  EXPECT_EQ(trace.entries[1].request.output_tokens, 64);
  EXPECT_EQ(trace.entries[2].request.token_ids, (std::vector{1, 2}));
  EXPECT_EQ(trace.entries[2].request.extra_body, R"({"lora":[]})");
  EXPECT_EQ(trace.entries[3].request.messages, R"([{"content":"hi","role":"user"}])");
  EXPECT_EQ(trace.entries[3].request.output_tokens, 9);
}

TEST(TraceTest, OrdersByTimeFromTheFirst) {
  ASSERT_OK_AND_ASSIGN(const Trace trace, ParseTrace(R"(
      {"prompt_tokens": 3, "timestamp": "2026-03-01T13:00:02.5+01:00"}
      {"prompt_tokens": 1, "timestamp": "2026-03-01 12:00:00"}
      {"prompt_tokens": 4, "timestamp": 1772366403}
      {"prompt_tokens": 2, "timestamp": "2026-03-01T12:00:01Z"})"));
  std::vector<double> times;
  for (const TraceEntry& entry : trace.entries) {
    times.push_back(entry.time);
    EXPECT_EQ(entry.prompt_tokens, times.size());
  }
  EXPECT_EQ(times, (std::vector<double>{0, 1, 2.5, 3}));
}

TEST(TraceTest, NamesBadLines) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"prompt": "cut)", "not valid JSON"},
      {"[1]", "not a JSON object"},
      {R"({"question": "?"})", "has no prompt"},
      {R"({"prompt": ""})", "prompt must be text or token ids"},
      {R"({"prompt": [1, -2]})", "prompt must be text or token ids"},
      {R"({"messages": ["hi"]})", "messages must be"},
      {R"({"prompt_tokens": 1.5})", "prompt_tokens must be a whole number"},
      {R"({"prompt": "a", "max_tokens": 1e30})", "max_tokens must be"},
      {R"({"prompt": "a", "adapter": 3})", "adapter must be text"},
      {R"({"prompt": "a", "time": "noon"})", "time must be"},
      {R"({"prompt": "a", "time": 1})", "has a timestamp, unlike"},
  };
  for (const auto& [line, words] : cases) {
    EXPECT_THAT(ParseTrace(absl::StrCat(R"({"prompt": "a"})", "\n\n", line)),
                FailsWith(kInvalid, absl::StrCat("line 3: ", words)));
  }
  EXPECT_THAT(ParseTrace("1\n2\n3\n4\n5\n6\n7\n"),
              FailsWith(kInvalid, "line 5: not a JSON object; and more"));
  EXPECT_THAT(ParseTrace("\n"), FailsWith(kInvalid, "no requests"));
}

TEST(RequestBodyTest, IsPatchedForAllThenTheAdapterThenTheRequest) {
  const BodyOptions options{
      .model = "base",
      .extra_body = R"({"ignore_eos": null, "a": 1, "b": 1})",
      .adapter_body = R"({"model": "base", "a": "{adapter}", "lora": [{"id": "{index}"}]})"};
  ASSERT_OK_AND_ASSIGN(const Body body, RequestBody(options, {.token_ids = {4},
                                                              .adapter = "v2-13",
                                                              .output_tokens = 6,
                                                              .extra_body = R"({"b": 3})"}));
  EXPECT_EQ(body.json,
            R"({"a":"v2-13","b":3,"lora":[{"id":13}],"max_tokens":6,"model":"base","prompt":[4],)"
            R"("stream":true,"stream_options":{"include_usage":true},"temperature":0})");
  EXPECT_FALSE(body.ignores_eos);
  EXPECT_EQ(RequestBody(options, {.text = "hi"})->json.find("lora"), std::string::npos);
  EXPECT_THAT(RequestBody(options, {.adapter = "sql"}), FailsWith(kInvalid, "ends in no number"));
  EXPECT_THAT(CheckBodyOptions({.extra_body = "{a:1}"}), FailsWith(kInvalid, "--extra_body"));
}

TEST(ModelListTest, GivesTheBaseModelAndItsSizes) {
  const std::string_view list = R"({"data": [{"id": "sql", "parent": "m"},
      {"id": "m", "parent": null, "max_model_len": 99, "meta": {"n_vocab": 7}}]})";
  ASSERT_OK_AND_ASSIGN(const ServerFacts facts, FactsFromModelList(list, ""));
  EXPECT_EQ(facts.model, "m");
  EXPECT_EQ(facts.max_context_tokens, 99);
  EXPECT_EQ(facts.vocab_size, 7);
  EXPECT_EQ(FactsFromModelList(list, "alias")->model, "alias");
  EXPECT_THAT(FactsFromModelList("<html>", ""), FailsWith(kInvalid, "--model"));
}

// Event i arrives at time i, a byte at a time.
absl::StatusOr<std::vector<double>> TokenTimes(const std::vector<std::string>& events) {
  StreamReader reader;
  for (size_t i = 0; i < events.size(); ++i) {
    for (const char byte : ": ping\r\n\r\ndata:" + events[i] + "\r\n\r\n") {
      RETURN_IF_ERROR(reader.Read({&byte, 1}, i));
    }
  }
  Outcome outcome;
  RETURN_IF_ERROR(reader.Finish(events.size(), outcome));
  return outcome.tokens;
}

std::string Choice(std::string_view fields) {
  return absl::StrCat(R"({"usage": null, "choices": [{)", fields, "}]}");
}

std::string Usage(int tokens) {
  return absl::StrCat(R"({"choices": [], "usage": {"completion_tokens": )", tokens, "}}");
}

TEST(StreamReaderTest, TimesTokensAndNotTheChunksAroundThem) {
  using Times = std::vector<double>;
  const std::string word = Choice(R"("text": "a", "finish_reason": null)");
  const std::string empty = Choice(R"("text": "")");
  const std::string last_word = Choice(R"("text": "a", "finish_reason": "length")");
  const std::string end = Choice(R"("text": "", "finish_reason": "length")");
  EXPECT_EQ(*TokenTimes({word, word, last_word, Usage(3), "[DONE]"}), (Times{0, 1, 2}));
  EXPECT_EQ(*TokenTimes({word, word, end, Usage(2)}), (Times{0, 1}));
  EXPECT_EQ(*TokenTimes({empty, word, empty, end, Usage(3)}), (Times{0, 1, 2}));
  EXPECT_EQ(*TokenTimes({empty, word, last_word, Usage(2)}), (Times{1, 2}));
  EXPECT_EQ(*TokenTimes({word, word, word, last_word, Usage(2)}), (Times{0, 3}));
  EXPECT_EQ(*TokenTimes({word, last_word, Usage(4)}), (Times{0, 1, 1, 1}));
  EXPECT_EQ(*TokenTimes({end, Usage(2)}), (Times{0, 0}));
  EXPECT_EQ(*TokenTimes({Choice(R"("delta": {"role": "assistant", "content": ""})"),
                         Choice(R"("delta": {"role": "assistant", "reasoning_content": "hm"})"),
                         Choice(R"("delta": {"content": "a"})"),
                         Choice(R"("delta": {}, "finish_reason": "stop")"), Usage(3)}),
            (Times{1, 2, 3}));

  EXPECT_THAT(TokenTimes({word, Usage(1)}), FailsWith(kInvalid, "finish_reason"));
  EXPECT_THAT(TokenTimes({last_word, "[DONE]"}), FailsWith(kInvalid, "no usage"));
  EXPECT_THAT(TokenTimes({last_word, Usage(2'000'000'000)}), FailsWith(kInvalid, "usage claims"));
  EXPECT_THAT(TokenTimes({"oops"}), FailsWith(kInvalid, "oops"));
  EXPECT_THAT(TokenTimes({word, R"({"error": {"message": "gone\u001b"}})"}),
              FailsWith(absl::StatusCode::kUnknown, R"(gone\x1b)"));
  EXPECT_THAT(StreamReader().Read(std::string(2 << 20, 'x'), 0), FailsWith(kInvalid, "1 MiB"));
}

TEST(ReportTest, ShowsEachTenantBesideTheTotal) {
  const Figures light{.seconds = 2, .requests = 5, .output_tokens_per_second = Summarize({12.5})};
  const Figures heavy{.seconds = 2,
                      .requests = 90,
                      .failed = 78,
                      .refused = 77,
                      .output_tokens_per_second = Summarize({37.1})};
  Figures total = heavy;
  total.output_tokens_per_second = Summarize({49.6});
  BenchmarkResult result;
  result.measured.figures = total;
  result.measured.tenants.push_back({.name = "light", .workload = {.rate = 3}, .figures = light});
  result.measured.tenants.push_back({.name = "<heavy>", .figures = heavy});

  const std::string text = JsonReport(result, "run");
  ASSERT_OK_AND_ASSIGN(const nlohmann::json report, ParseJsonObject(text));
  EXPECT_EQ(report.at("version").dump(), "1");
  EXPECT_TRUE(report.at("preemptions").is_null());
  const nlohmann::json& tenants = report.at("tenants");
  ASSERT_EQ(tenants.size(), 2);
  EXPECT_EQ(tenants.at(0).at("rate").dump(), "3.0");
  EXPECT_EQ(tenants.at(1).at("tenant").dump(), R"("<heavy>")");
  EXPECT_EQ(tenants.at(1).at("refused").dump(), "77");

  ASSERT_OK_AND_ASSIGN(const std::string page, HtmlReport(text));
  EXPECT_NE(page.find("run: &lt;heavy&gt;"), std::string::npos);
  for (const std::string& shown : {page, TextReport(result)}) {
    for (const char* part : {"light", "12.5", "37.1", "49.6", "refused", "77"}) {
      EXPECT_NE(shown.find(part), std::string::npos) << part;
    }
  }
}

TEST(ReportTest, ReadsOneWithoutAVersionButNotALaterOne) {
  EXPECT_TRUE(HtmlReport(R"({"output_tokens_per_second": {"p50": 1}})").ok());
  EXPECT_TRUE(HtmlReport(R"({"output_tokens_per_second": {"p50": 1}, "tenants": [7, {}]})").ok());
  EXPECT_EQ(
      HtmlReport(R"({"version": 2, "output_tokens_per_second": {"p50": 1}})").status(),
      absl::InvalidArgumentError("the report has version 2, and this program reads version 1"));
}

}  // namespace
}  // namespace loraplex
