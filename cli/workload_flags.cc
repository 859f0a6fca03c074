#include "cli/workload_flags.h"

#include <memory>
#include <string_view>
#include <utility>

#include "absl/flags/flag.h"
#include "cli/shared_flags.h"
#include "cli/subcommand.h"
#include "common/status_macros.h"
#include "engine/adapters/adapter_names.h"
#include "loadtest/connection.h"
#include "loadtest/trace.h"

ABSL_FLAG(std::string, workload, "cpu-16", "cpu-1, cpu-16, gpu-1, gpu-64 or gpu-moe.");
ABSL_FLAG(std::optional<int>, concurrency, std::nullopt,
          "The most requests in flight. Default: the workload's, and no limit in an open loop.");
ABSL_FLAG(std::optional<double>, rate, std::nullopt,
          "Opens the loop: sends this many requests a second, whether or not they are answered.");
ABSL_FLAG(std::optional<double>, burstiness, std::nullopt,
          "With --rate: the gaps' standard deviation over their mean. 0 is even, and above 1 is "
          "bursty. Default: 1, Poisson.");
ABSL_FLAG(std::optional<int>, requests, std::nullopt,
          "Requests in each repeat. Default: the concurrency, or the whole trace.");
ABSL_FLAG(
    std::optional<double>, seconds, std::nullopt,
    "How long each repeat sends, in place of --requests. Default: 30 with --rate or --sweep.");
ABSL_FLAG(std::optional<int>, repeats, std::nullopt,
          "Timed runs, each with new prompts. Default: 3, and 1 with --seconds, --rate, --sweep or "
          "--trace.");
ABSL_FLAG(bool, warm_up, true, "First loads the adapters and caches the shared prefixes, untimed.");
ABSL_FLAG(bool, keep_going, false,
          "Counts a failed request instead of ending the run. An open loop always does.");

ABSL_FLAG(std::string, prompt_tokens, "",
          "Tokens in each prompt: N, uniform:MIN,MAX, normal:MEAN,SD[,MAX], "
          "lognormal:MEAN,SD[,MAX] or exponential:MEAN[,MAX]. Default: the workload's.");
ABSL_FLAG(std::string, output_tokens, "",
          "Tokens in each answer, in the same forms. Default: the workload's.");
ABSL_FLAG(std::string, prompt_form, "",
          "Sends random token ids, or random words as text or as a chat message: ids, text, chat. "
          "Default: ids, or the form of the trace's first prompt.");
ABSL_FLAG(std::optional<int>, vocab_size, std::nullopt,
          "Token ids are drawn below this. Default: what the server says, or else 32000.");
ABSL_FLAG(int, shared_prefix_tokens, 0, "Leading tokens that prompts have in common.");
ABSL_FLAG(int, num_prefixes, 1, "How many different shared prefixes there are.");
ABSL_FLAG(std::string, trace, "", "A JSON Lines file of the requests to send.");
ABSL_FLAG(std::optional<double>, trace_speed, std::nullopt,
          "Divides the trace's times, which are seconds: 1000 reads them as milliseconds.");

ABSL_FLAG(std::optional<int>, num_adapters, std::nullopt,
          "Adapters that the requests use. 0 is the base model. Default: the trace's, or 0.");
ABSL_FLAG(std::string, popularity, "",
          "one, distinct (in turn), uniform or zipf. Default: distinct, or zipf with --zipf.");
ABSL_FLAG(std::optional<double>, zipf, std::nullopt,
          "Draws the adapters by Zipf's law with this exponent. 0 is uniform.");
ABSL_FLAG(std::string, adapter_prefix, "synthetic-",
          "The adapters' ids are this followed by 0, 1, 2 and so on.");

ABSL_FLAG(std::optional<double>, max_first_token_ms, std::nullopt,
          "A good request has its first token within this.");
ABSL_FLAG(std::optional<double>, max_token_ms, std::nullopt,
          "A good request's mean time between tokens is within this.");
ABSL_FLAG(std::optional<double>, max_request_ms, std::nullopt, "A good request ends within this.");
ABSL_FLAG(double, attainment, 0.95, "The limits are met if this share of requests is good.");
ABSL_FLAG(bool, sweep, false,
          "Finds the highest rate that meets the limits, starting at --rate or at 1.");

namespace loraplex {
namespace {

constexpr double kDefaultOpenLoopSeconds = 30;

absl::Status ReadLengths(const absl::Flag<std::string>& flag, Lengths& lengths) {
  const std::string text = absl::GetFlag(flag);
  if (text.empty()) return absl::OkStatus();
  absl::StatusOr<Lengths> parsed = Lengths::Parse(text);
  if (!parsed.ok()) {
    return Invalid("--", absl::GetFlagReflectionHandle(flag).Name(), " ",
                   parsed.status().message());
  }
  lengths = *std::move(parsed);
  return absl::OkStatus();
}

absl::Status ReadPrompts(Workload& workload) {
  RETURN_IF_ERROR(ReadLengths(FLAGS_prompt_tokens, workload.prompt_tokens));
  RETURN_IF_ERROR(ReadLengths(FLAGS_output_tokens, workload.output_tokens));
  const std::string form = absl::GetFlag(FLAGS_prompt_form);
  if (form == "text") {
    workload.prompt_form = PromptForm::kText;
  } else if (form == "chat") {
    workload.prompt_form = PromptForm::kChat;
  } else if (!form.empty() && form != "ids") {
    return Invalid("--prompt_form must be ids, text or chat");
  }
  workload.vocab_size = absl::GetFlag(FLAGS_vocab_size);
  workload.shared_prefix_tokens = absl::GetFlag(FLAGS_shared_prefix_tokens);
  workload.num_prefixes = absl::GetFlag(FLAGS_num_prefixes);
  if (absl::GetFlag(FLAGS_trace).empty()) return absl::OkStatus();
  if (!absl::GetFlag(FLAGS_prompt_tokens).empty()) {
    return Invalid("--prompt_tokens does not go with --trace, which has the prompts");
  }
  ASSIGN_OR_RETURN(Trace trace, ReadTrace(absl::GetFlag(FLAGS_trace)));
  // The warm-up's prompts are drawn, and a server that is sent only text may take no ids.
  const Request& first = trace.entries.front().request;
  if (form.empty() && !first.text.empty()) workload.prompt_form = PromptForm::kText;
  if (form.empty() && !first.messages.empty()) workload.prompt_form = PromptForm::kChat;
  if (absl::GetFlag(FLAGS_num_adapters) == 0) {
    for (TraceEntry& entry : trace.entries) entry.request.adapter.clear();
  }
  workload.trace = std::make_shared<const Trace>(std::move(trace));
  return absl::OkStatus();
}

absl::Status ReadAdapters(Workload& workload) {
  const std::string popularity = absl::GetFlag(FLAGS_popularity);
  workload.adapter_ids = absl::GetFlag(FLAGS_adapters);
  for (const std::string& id : workload.adapter_ids) {
    if (absl::GetFlag(FLAGS_num_adapters))
      return Invalid("give --adapters or --num_adapters, not both");
    RETURN_IF_ERROR(CheckUtf8(id, "--adapters"));
    RETURN_IF_ERROR(WithContext(CheckAdapterId(id), "--adapters"));
  }
  workload.num_adapters =
      absl::GetFlag(FLAGS_num_adapters).value_or(std::ssize(workload.adapter_ids));
  workload.adapter_prefix = absl::GetFlag(FLAGS_adapter_prefix);
  workload.zipf = absl::GetFlag(FLAGS_zipf);
  if (popularity.empty()) return absl::OkStatus();
  if (workload.zipf && popularity != "zipf") return Invalid("--zipf goes with --popularity=zipf");
  if (popularity == "one") {
    workload.num_adapters = 1;
  } else if (popularity == "uniform") {
    workload.zipf = 0;
  } else if (popularity == "zipf") {
    workload.zipf = workload.zipf.value_or(1);
  } else if (popularity != "distinct") {
    return Invalid("--popularity must be one, distinct, uniform or zipf");
  }
  if (workload.num_adapters == 0) return Invalid("--popularity needs --num_adapters or --adapters");
  return absl::OkStatus();
}

absl::Status ReadPace(Workload& workload) {
  const std::optional<int> concurrency = absl::GetFlag(FLAGS_concurrency);
  const std::optional<int> requests = absl::GetFlag(FLAGS_requests);
  workload.sweep = absl::GetFlag(FLAGS_sweep);
  workload.rate = absl::GetFlag(FLAGS_rate);
  if (workload.sweep && !workload.rate) workload.rate = 1;
  if (absl::GetFlag(FLAGS_burstiness) && !workload.rate)
    return Invalid("--burstiness needs --rate");
  workload.burstiness = absl::GetFlag(FLAGS_burstiness).value_or(1);
  workload.trace_speed = absl::GetFlag(FLAGS_trace_speed);
  if (workload.trace && workload.trace->timed && !workload.open_loop() && !concurrency) {
    workload.trace_speed = 1;
  }
  if (concurrency || workload.open_loop()) workload.concurrency = concurrency;

  workload.seconds = absl::GetFlag(FLAGS_seconds);
  if (workload.seconds && requests) return Invalid("give --seconds or --requests, not both");
  if (workload.rate && !workload.seconds && !requests) workload.seconds = kDefaultOpenLoopSeconds;
  workload.requests = requests.value_or(workload.trace ? std::ssize(workload.trace->entries)
                                                       : workload.concurrency.value_or(1));
  const bool waves = !workload.seconds && !workload.rate && !workload.trace;
  workload.repeats = absl::GetFlag(FLAGS_repeats).value_or(waves ? 3 : 1);
  workload.warm_up = absl::GetFlag(FLAGS_warm_up);
  workload.keep_going = absl::GetFlag(FLAGS_keep_going) || workload.open_loop();
  return absl::OkStatus();
}

}  // namespace

std::vector<absl::CommandLineFlag*> WorkloadFlags() {
  return FlagList(FLAGS_workload, FLAGS_concurrency, FLAGS_rate, FLAGS_burstiness, FLAGS_requests,
                  FLAGS_seconds, FLAGS_repeats, FLAGS_warm_up, FLAGS_keep_going,
                  FLAGS_prompt_tokens, FLAGS_output_tokens, FLAGS_prompt_form, FLAGS_vocab_size,
                  FLAGS_shared_prefix_tokens, FLAGS_num_prefixes, FLAGS_trace, FLAGS_trace_speed,
                  FLAGS_adapters, FLAGS_num_adapters, FLAGS_popularity, FLAGS_zipf,
                  FLAGS_adapter_prefix, FLAGS_max_first_token_ms, FLAGS_max_token_ms,
                  FLAGS_max_request_ms, FLAGS_attainment, FLAGS_sweep);
}

absl::StatusOr<Workload> WorkloadFromFlags(uint64_t seed) {
  ASSIGN_OR_RETURN(Workload workload, StandardWorkload(absl::GetFlag(FLAGS_workload)));
  workload.seed = seed;
  workload.limits = {.first_token_ms = absl::GetFlag(FLAGS_max_first_token_ms),
                     .token_ms = absl::GetFlag(FLAGS_max_token_ms),
                     .request_ms = absl::GetFlag(FLAGS_max_request_ms),
                     .attainment = absl::GetFlag(FLAGS_attainment)};
  RETURN_IF_ERROR(ReadPrompts(workload));
  RETURN_IF_ERROR(ReadAdapters(workload));
  RETURN_IF_ERROR(ReadPace(workload));
  return workload;
}

}  // namespace loraplex
