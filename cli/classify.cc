#include "cli/classify.h"

#include <algorithm>
#include <numeric>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "cli/prompt_flags.h"
#include "cli/shared_flags.h"
#include "cli/terminal.h"
#include "common/status_macros.h"
#include "loadtest/connection.h"
#include "nlohmann/json.hpp"

namespace loraplex {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMaxShownLabels = 5;

// `Scores` is a Classification or a TokenClassification. This returns its best labels first.
template <typename Scores>
std::string Ranking(const v1::Classification& answer, const Scores& scores) {
  const int count = std::min({answer.labels_size(), scores.probs_size(), scores.logits_size()});
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order,
                           [&](int a, int b) { return scores.logits(a) > scores.logits(b); });
  order.resize(std::min(order.size(), kMaxShownLabels));
  std::string text;
  for (const int label : order) {
    absl::StrAppendFormat(&text, "  %s %.4f", answer.labels(label), scores.probs(label));
  }
  // A reward model's score is its one logit.
  if (count == 1 && answer.problem_type() != v1::PROBLEM_TYPE_REGRESSION) {
    absl::StrAppendFormat(&text, "  (logit %.4f)", scores.logits(0));
  }
  return text;
}

std::string Line(std::string_view text) {
  return absl::StrReplaceAll(EscapeControls(text), {{"\n", "\\n"}}) + "\n";
}

std::string Lines(const std::string& adapter, int width, const v1::Classification& answer) {
  if (answer.tokens().empty()) {
    return Line(absl::StrFormat("%-*s%s", width, adapter, Ranking(answer, answer)));
  }
  std::string text = Line(adapter);
  for (const v1::TokenClassification& token : answer.tokens()) {
    const std::string name =
        token.text().empty() ? absl::StrCat(token.token_id()) : Quoted(token.text());
    text += Line(absl::StrFormat("  %-16s%s", name, Ranking(answer, token)));
  }
  return text;
}

template <typename Scores>
void AddScores(const Scores& scores, Json& object) {
  object["label"] = scores.label();
  object["probs"] = std::vector<float>(scores.probs().begin(), scores.probs().end());
  object["logits"] = std::vector<float>(scores.logits().begin(), scores.logits().end());
}

Json ToJson(size_t input, const std::string& adapter, const v1::Classification& answer) {
  Json object = {{"input", input}, {"adapter_id", adapter}};
  object["labels"] = std::vector<std::string>(answer.labels().begin(), answer.labels().end());
  if (answer.tokens().empty()) AddScores(answer, object);
  for (const v1::TokenClassification& token : answer.tokens()) {
    Json entry = {{"token_id", token.token_id()}, {"text", token.text()}};
    AddScores(token, entry);
    object["tokens"].push_back(entry);
  }
  return object;
}

// The response has an output for each adapter, text by text.
std::string Report(std::span<const std::string_view> texts,
                   const std::vector<std::string>& adapters, const v1::ClassifyResponse& response) {
  const bool as_json = absl::GetFlag(FLAGS_json);
  int width = 0;
  for (const std::string& adapter : adapters) width = std::max<int>(width, adapter.size());
  std::string table;
  Json list = Json::array();
  for (int index = 0; index < response.outputs_size(); ++index) {
    const size_t input = index / adapters.size();
    const size_t turn = index % adapters.size();
    if (as_json) {
      list.push_back(ToJson(input, adapters[turn], response.outputs(index)));
      continue;
    }
    if (texts.size() > 1 && turn == 0) {
      absl::StrAppend(&table, input > 0 ? "\n" : "", Line(Quoted(texts[input])));
    }
    table += Lines(adapters[turn], width, response.outputs(index));
  }
  if (!as_json) return table;
  // ASCII, so that no label can command a terminal.
  const Json whole = {{"outputs", list}};
  return whole.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

absl::Status Classify(const Invocation& invocation) {
  const std::vector<std::string> adapters = absl::GetFlag(FLAGS_adapters);
  if (adapters.empty()) return Invalid("--adapters is required");
  for (const std::string& adapter : adapters) RETURN_IF_ERROR(CheckUtf8(adapter, "--adapters"));
  ASSIGN_OR_RETURN(const std::vector<v1::Prompt> prompts, PromptsFromFlags(invocation.operands));
  v1::ClassifyRequest request;
  for (const v1::Prompt& prompt : prompts) {
    for (const std::string& adapter : adapters) {
      (*request.add_prompts() = prompt).set_adapter_id(adapter);
    }
  }
  ASSIGN_OR_RETURN(const ClientCredentials credentials, CredentialsFromFlags());
  const Connection connection(absl::GetFlag(FLAGS_grpc_address), credentials);
  grpc::ClientContext context;
  v1::ClassifyResponse response;
  RETURN_IF_ERROR(connection.Outcome(connection.stub().Classify(&context, request, &response)));
  if (response.outputs_size() != request.prompts_size()) {
    return absl::InternalError("the server did not answer every prompt");
  }
  return Print(Report(invocation.operands, adapters, response));
}

}  // namespace

Subcommand ClassifySubcommand() {
  return {
      .name = "classify",
      .usage = "--adapters=ID,... [flags] TEXT...",
      .summary = "Has a server's classifiers or reward models score each text.",
      .flags = WithConnectionFlags(
          FlagList(FLAGS_adapters, FLAGS_chat, FLAGS_system, FLAGS_token_ids, FLAGS_json)),
      .max_operands = SIZE_MAX,
      .run = Classify,
  };
}

}  // namespace loraplex
