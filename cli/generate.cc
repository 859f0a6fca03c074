#include "cli/generate.h"

#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "cli/prompt_flags.h"
#include "cli/shared_flags.h"
#include "cli/terminal.h"
#include "common/status_macros.h"
#include "common/whole_file.h"
#include "loadtest/connection.h"

ABSL_FLAG(std::vector<std::string>, mix, {},
          "Adds the answer of a weighted sum of adapters, as in pirate=0.7,json=0.5.");
ABSL_FLAG(bool, base, false, "Shows the base model's answer beside the others.");
ABSL_FLAG(int32_t, max_tokens, 256, "The most tokens in an answer. 0 is the server's default.");
ABSL_FLAG(float, temperature, 0, "0 is greedy.");
ABSL_FLAG(int32_t, top_k, 0,
          "Samples from this many of the likeliest tokens. -1 is off, and 0 the server's default.");
ABSL_FLAG(float, top_p, 0,
          "Samples from the likeliest tokens that reach this probability. 1 is off, and 0 the "
          "server's default.");
ABSL_FLAG(float, min_p, 0,
          "Drops tokens less likely than this share of the likeliest one. -1 is off, and 0 the "
          "server's default.");
ABSL_FLAG(std::optional<float>, repetition_penalty, std::nullopt,
          "Weakens the tokens of the prompt and the answer so far by this factor. 1 is off. "
          "Default: the server's.");
ABSL_FLAG(float, presence_penalty, 0, "Subtracted from the logits of the answer's tokens so far.");
ABSL_FLAG(float, frequency_penalty, 0, "The same, for each time that a token has come.");
ABSL_FLAG(std::string, stop, "", "Ends an answer before this text.");
ABSL_FLAG(std::vector<std::string>, stop_token_ids, {}, "Ends an answer at any of these ids.");
ABSL_FLAG(bool, ignore_eos, false, "Goes on past the model's end-of-sequence tokens.");
ABSL_FLAG(std::string, schema, "",
          "A JSON Schema that each answer keeps to, or the path of a file that holds one.");

namespace loraplex {
namespace {

absl::Status ReadMix(v1::Prompt& prompt) {
  for (const std::string& part : absl::GetFlag(FLAGS_mix)) {
    RETURN_IF_ERROR(CheckUtf8(part, "--mix"));
    const size_t equals = part.rfind('=');
    float weight = 0;
    if (equals == std::string::npos || !absl::SimpleAtof(part.substr(equals + 1), &weight)) {
      return Invalid("--mix: ", Quoted(part), " is not ID=WEIGHT");
    }
    v1::WeightedAdapter& adapter = *prompt.add_adapters();
    adapter.set_adapter_id(part.substr(0, equals));
    adapter.set_weight(weight);
  }
  return absl::OkStatus();
}

std::string TitleOf(const v1::Prompt& prompt) {
  std::string title = prompt.adapter_id();
  for (const v1::WeightedAdapter& part : prompt.adapters()) {
    absl::StrAppend(&title, title.empty() ? "" : " + ", part.weight(), " ", part.adapter_id());
  }
  return title.empty() ? "(base model)" : title;
}

absl::StatusOr<v1::Sampling> SamplingFromFlags() {
  v1::Sampling sampling;
  sampling.set_max_tokens(absl::GetFlag(FLAGS_max_tokens));
  sampling.set_temperature(absl::GetFlag(FLAGS_temperature));
  sampling.set_top_k(absl::GetFlag(FLAGS_top_k));
  sampling.set_top_p(absl::GetFlag(FLAGS_top_p));
  sampling.set_min_p(absl::GetFlag(FLAGS_min_p));
  if (const auto penalty = absl::GetFlag(FLAGS_repetition_penalty)) {
    sampling.set_repetition_penalty(*penalty);
  }
  sampling.set_presence_penalty(absl::GetFlag(FLAGS_presence_penalty));
  sampling.set_frequency_penalty(absl::GetFlag(FLAGS_frequency_penalty));
  sampling.set_ignore_eos(absl::GetFlag(FLAGS_ignore_eos));
  if (const auto seed = absl::GetFlag(FLAGS_seed)) sampling.set_seed(*seed);
  if (const std::string stop = absl::GetFlag(FLAGS_stop); !stop.empty()) {
    RETURN_IF_ERROR(CheckUtf8(stop, "--stop"));
    sampling.add_stop(stop);
  }
  RETURN_IF_ERROR(ReadIds(FLAGS_stop_token_ids, *sampling.mutable_stop_token_ids()));
  return sampling;
}

absl::Status ReadSchema(v1::Prompt& prompt) {
  // The server has the real limit, which is lower.
  constexpr int64_t kMaxFileBytes = 4 << 20;
  absl::StatusOr<std::string> schema = absl::GetFlag(FLAGS_schema);
  if (schema->empty()) return absl::OkStatus();
  if (!absl::StripLeadingAsciiWhitespace(*schema).starts_with('{')) {
    schema = ReadWholeFile(*schema, kMaxFileBytes);
  }
  if (!schema.ok()) return Invalid("--schema: ", schema.status().message());
  RETURN_IF_ERROR(CheckUtf8(*schema, "--schema"));
  prompt.mutable_constraint()->set_json_schema(*schema);
  return absl::OkStatus();
}

absl::StatusOr<v1::GenerateRequest> RequestFromFlags(std::span<const std::string_view> operands) {
  ASSIGN_OR_RETURN(std::vector<v1::Prompt> prompts, PromptsFromFlags(operands));
  v1::Prompt& prompt = prompts.front();
  ASSIGN_OR_RETURN(*prompt.mutable_sampling(), SamplingFromFlags());
  RETURN_IF_ERROR(ReadSchema(prompt));

  v1::GenerateRequest request;
  const std::vector<std::string> adapters = absl::GetFlag(FLAGS_adapters);
  v1::Prompt mix = prompt;
  RETURN_IF_ERROR(ReadMix(mix));
  if ((adapters.empty() && mix.adapters().empty()) || absl::GetFlag(FLAGS_base))
    *request.add_prompts() = prompt;
  for (const std::string& adapter : adapters) {
    RETURN_IF_ERROR(CheckUtf8(adapter, "--adapters"));
    prompt.set_adapter_id(adapter);
    *request.add_prompts() = prompt;
  }
  if (!mix.adapters().empty()) *request.add_prompts() = mix;
  return request;
}

absl::Status StreamAnswer(const Connection& connection, const v1::GenerateRequest& request) {
  const bool as_ids = !request.prompts(0).token_ids().empty();
  grpc::ClientContext context;
  const auto reader = connection.stub().GenerateStream(&context, request);
  bool printed = false;
  for (v1::GenerateStreamResponse response; reader->Read(&response);) {
    std::string piece;
    for (const v1::Output& output : response.outputs()) {
      if (!as_ids) {
        piece += EscapeControls(output.text());
        continue;
      }
      for (const int32_t id : output.token_ids()) {
        absl::StrAppend(&piece, printed || !piece.empty() ? " " : "", id);
      }
    }
    printed |= !piece.empty();
    RETURN_IF_ERROR(Print(piece));
  }
  absl::Status outcome = connection.Outcome(reader->Finish());
  if (printed || outcome.ok()) outcome.Update(Print("\n"));
  return outcome;
}

absl::Status CompareAnswers(const Connection& connection, const v1::GenerateRequest& request) {
  grpc::ClientContext context;
  v1::GenerateResponse response;
  RETURN_IF_ERROR(connection.Outcome(connection.stub().Generate(&context, request, &response)));
  if (response.outputs_size() != request.prompts_size()) {
    return absl::InternalError("the server did not answer every prompt");
  }
  std::vector<Column> columns;
  for (int index = 0; index < request.prompts_size(); ++index) {
    const v1::Prompt& prompt = request.prompts(index);
    const v1::Output& output = response.outputs(index);
    columns.push_back({
        .title = TitleOf(prompt),
        .text = prompt.token_ids().empty() ? output.text() : absl::StrJoin(output.token_ids(), " "),
    });
  }
  return Print(SideBySide(columns, TerminalWidth()));
}

absl::Status Generate(const Invocation& invocation) {
  ASSIGN_OR_RETURN(const v1::GenerateRequest request, RequestFromFlags(invocation.operands));
  ASSIGN_OR_RETURN(const ClientCredentials credentials, CredentialsFromFlags());
  const Connection connection(absl::GetFlag(FLAGS_grpc_address), credentials);
  return request.prompts_size() == 1 ? StreamAnswer(connection, request)
                                     : CompareAnswers(connection, request);
}

}  // namespace

Subcommand GenerateSubcommand() {
  return {
      .name = "generate",
      .usage = "[flags] TEXT",
      .summary = "Asks a server. One answer is streamed; several are shown side by side.",
      .flags = WithConnectionFlags(
          FlagList(FLAGS_adapters, FLAGS_mix, FLAGS_base, FLAGS_chat, FLAGS_system, FLAGS_token_ids,
                   FLAGS_max_tokens, FLAGS_temperature, FLAGS_top_k, FLAGS_top_p, FLAGS_min_p,
                   FLAGS_repetition_penalty, FLAGS_presence_penalty, FLAGS_frequency_penalty,
                   FLAGS_seed, FLAGS_stop, FLAGS_stop_token_ids, FLAGS_ignore_eos, FLAGS_schema)),
      .max_operands = 1,
      .run = Generate,
  };
}

}  // namespace loraplex
