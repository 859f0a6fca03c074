#include "cli/bench.h"

#include <optional>
#include <random>
#include <string>

#include "absl/flags/flag.h"
#include "backends/checkpoint/hub/resolve_model.h"
#include "backends/models/lora_targets.h"
#include "bench/benchmark.h"
#include "bench/grpc_target.h"
#include "bench/report.h"
#include "bench/synthetic_adapters.h"
#include "bench/workload.h"
#include "cli/shared_flags.h"
#include "cli/terminal.h"
#include "common/status_macros.h"

ABSL_FLAG(std::string, workload, "cpu-16", "cpu-1, cpu-16, gpu-1, gpu-64 or gpu-moe.");
ABSL_FLAG(std::optional<int>, concurrency, std::nullopt,
          "Requests in flight at once. Default: the workload's.");
ABSL_FLAG(std::optional<int>, prompt_tokens, std::nullopt,
          "Tokens in each prompt. Default: the workload's.");
ABSL_FLAG(std::optional<int>, output_tokens, std::nullopt,
          "Tokens in each answer. Default: the workload's.");
ABSL_FLAG(std::optional<int>, requests, std::nullopt,
          "Requests in each repeat. Default: the concurrency.");
ABSL_FLAG(int, repeats, 3, "Timed runs, each with new prompts.");
ABSL_FLAG(int, num_adapters, 0, "Adapters that the requests take in turn. 0 is the base model.");
ABSL_FLAG(std::optional<double>, zipf, std::nullopt,
          "Draws the adapters by Zipf's law with this exponent instead. 0 is uniform.");
ABSL_FLAG(int, shared_prefix_tokens, 0, "Leading tokens that all prompts have in common.");
ABSL_FLAG(std::string, adapter_prefix, "synthetic-",
          "The adapters' ids are this followed by 0, 1, 2 and so on.");
ABSL_FLAG(bool, json, false, "Prints one JSON object instead of a table.");
ABSL_FLAG(std::string, write_adapters, "",
          "Instead of measuring, writes --num_adapters PEFT adapters with random weights for "
          "--model into this folder.");
ABSL_FLAG(int, adapter_rank, 16, "The rank of the adapters written.");
ABSL_FLAG(std::string, adapter_dtype, "bfloat16",
          "The dtype of the adapters written: float32, bfloat16 or float16.");

namespace loraplex {
namespace {

uint64_t SeedFromFlags() { return absl::GetFlag(FLAGS_seed).value_or(std::random_device()()); }

absl::Status WriteAdapters() {
  const SyntheticAdapters adapters{
      .base_model = absl::GetFlag(FLAGS_model),
      .prefix = absl::GetFlag(FLAGS_adapter_prefix),
      .count = absl::GetFlag(FLAGS_num_adapters),
      .rank = absl::GetFlag(FLAGS_adapter_rank),
      .dtype = absl::GetFlag(FLAGS_adapter_dtype),
      .seed = SeedFromFlags(),
  };
  if (adapters.base_model.empty()) return Invalid("--write_adapters needs --model");
  ASSIGN_OR_RETURN(const std::filesystem::path model_folder,
                   ResolveModel(adapters.base_model, ModelFiles::kConfigOnly));
  ASSIGN_OR_RETURN(const std::vector<LoraTarget> targets, ProjectionsOf(model_folder));
  const std::string folder = absl::GetFlag(FLAGS_write_adapters);
  RETURN_IF_ERROR(WriteSyntheticAdapters(adapters, targets, folder));
  return Print(EscapeControls(absl::StrCat("Wrote ", AdapterName(adapters.prefix, 0), " to ",
                                           AdapterName(adapters.prefix, adapters.count - 1), " in ",
                                           folder, "\n")));
}

absl::StatusOr<Workload> WorkloadFromFlags() {
  ASSIGN_OR_RETURN(Workload workload, StandardWorkload(absl::GetFlag(FLAGS_workload)));
  workload.concurrency = absl::GetFlag(FLAGS_concurrency).value_or(workload.concurrency);
  workload.requests = absl::GetFlag(FLAGS_requests).value_or(workload.concurrency);
  workload.prompt_tokens = absl::GetFlag(FLAGS_prompt_tokens).value_or(workload.prompt_tokens);
  workload.output_tokens = absl::GetFlag(FLAGS_output_tokens).value_or(workload.output_tokens);
  workload.repeats = absl::GetFlag(FLAGS_repeats);
  workload.num_adapters = absl::GetFlag(FLAGS_num_adapters);
  workload.zipf = absl::GetFlag(FLAGS_zipf);
  workload.shared_prefix_tokens = absl::GetFlag(FLAGS_shared_prefix_tokens);
  workload.adapter_prefix = absl::GetFlag(FLAGS_adapter_prefix);
  workload.seed = SeedFromFlags();
  return workload;
}

absl::Status Bench(std::span<const std::string_view>) {
  if (!absl::GetFlag(FLAGS_write_adapters).empty()) return WriteAdapters();
  if (!absl::GetFlag(FLAGS_model).empty()) {
    return Invalid("--model is for --write_adapters; a run measures the server at --grpc_address");
  }
  ASSIGN_OR_RETURN(const Workload workload, WorkloadFromFlags());
  const std::unique_ptr<LoadTarget> target = NewGrpcTarget(absl::GetFlag(FLAGS_grpc_address));
  ASSIGN_OR_RETURN(const BenchmarkResult result, RunBenchmark(workload, *target));
  return Print(absl::GetFlag(FLAGS_json) ? JsonReport(result) : EscapeControls(TextReport(result)));
}

}  // namespace

Subcommand BenchSubcommand() {
  return {
      .name = "bench",
      .usage = "[flags]",
      .summary = "Measures a server's throughput and latency, or writes adapters to do it with.",
      .flags = FlagList(FLAGS_workload, FLAGS_concurrency, FLAGS_prompt_tokens, FLAGS_output_tokens,
                        FLAGS_requests, FLAGS_repeats, FLAGS_num_adapters, FLAGS_zipf,
                        FLAGS_shared_prefix_tokens, FLAGS_adapter_prefix, FLAGS_seed, FLAGS_json,
                        FLAGS_grpc_address, FLAGS_write_adapters, FLAGS_model, FLAGS_adapter_rank,
                        FLAGS_adapter_dtype),
      .run = Bench,
  };
}

}  // namespace loraplex
