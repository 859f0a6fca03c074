#include "cli/serve.h"

#include <cstdlib>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/flags/flag.h"
#include "absl/log/globals.h"
#include "backends/checkpoint/hub/resolve_model.h"
#include "backends/executor_options.h"
#include "backends/parallel/create_executor.h"
#include "cli/byte_size.h"
#include "cli/shared_flags.h"
#include "cli/stop_signals.h"
#include "cli/terminal.h"
#include "common/status_macros.h"
#include "server/server.h"
#include "server/text/tokenizer.h"
#include "spdlog/sinks/stdout_color_sinks.h"
#include "spdlog/spdlog.h"

using loraplex::ByteSize;
using loraplex::ExecutorOptions;
using loraplex::ServerOptions;

ABSL_FLAG(std::string, adapter_dir, "",
          "A folder of PEFT adapters: DIR/NAME is the adapter NAME, loaded on first use.");
ABSL_FLAG(bool, random_weights, false,
          "Draws the weights instead of reading them, so that the model needs only config.json.");
ABSL_FLAG(std::string, device, ExecutorOptions().device, "auto, cpu or cuda.");
ABSL_FLAG(std::string, backend, ExecutorOptions().backend,
          "tuned (the vector kernels) or reference (plain LibTorch).");
ABSL_FLAG(std::string, dtype, ExecutorOptions().dtype, "auto, float32, bfloat16 or float16.");
ABSL_FLAG(int, threads, ExecutorOptions().threads,
          "Compute threads. 0 is as many as the CPU quota allows.");
ABSL_FLAG(int32_t, max_step_tokens, ExecutorOptions().max_step_tokens,
          "The most prompt and output tokens in one step.");
ABSL_FLAG(ByteSize, kv_cache_bytes, {ExecutorOptions().kv_cache_bytes},
          "Memory for the KV cache, in bytes, KiB, MiB or GiB. 0 is a share of the free memory.");
ABSL_FLAG(ByteSize, adapter_cache_bytes, {ServerOptions().adapter_cache_bytes},
          "Memory for loaded adapters. Idle ones are evicted to stay under it.");
ABSL_FLAG(int32_t, max_queued_prompts, ServerOptions().max_queued_prompts,
          "The most prompts accepted and not yet finished. A call beyond it is refused.");
ABSL_FLAG(std::string, expert_lora_layout, "auto",
          "The order of B's columns in adapters that pack all experts into one matrix: rank_major, "
          "grouped_by_expert, or auto for what the adapter's config says.");
ABSL_FLAG(int, tensor_parallel, ExecutorOptions().tensor_parallel,
          "The number of ranks that share the model, on all nodes together.");
ABSL_FLAG(bool, expert_parallel, false,
          "Gives each rank whole experts instead of a slice of each.");
ABSL_FLAG(std::string, expert_dispatch, ExecutorOptions().expert_dispatch,
          "With --expert_parallel: replicated (all tokens on every rank) or all_to_all.");
ABSL_FLAG(std::string, reduce, ExecutorOptions().reduce,
          "How ranks sum their results: auto, fused, shared_memory or c10d.");
ABSL_FLAG(std::optional<int>, nodes, std::nullopt,
          "The number of processes that hold the ranks. Default: $LWS_GROUP_SIZE, or 1.");
ABSL_FLAG(std::optional<int>, node_rank, std::nullopt,
          "This process's place among them. Only node 0 serves gRPC. Default: $LWS_WORKER_INDEX, "
          "or 0.");
ABSL_FLAG(std::optional<std::string>, leader_address, std::nullopt,
          "HOST or HOST:PORT at which the nodes reach node 0. Default: $LWS_LEADER_ADDRESS.");

namespace loraplex {
namespace {

// Sets `option` from the flag, or else from the environment variable, or else leaves it.
template <typename T>
absl::Status ReadFlagOrVariable(const absl::Flag<std::optional<T>>& flag, const char* variable,
                                T& option) {
  const char* text = std::getenv(variable);
  std::string error;
  if (const std::optional<T> value = absl::GetFlag(flag)) {
    option = *value;
  } else if (text != nullptr && *text != '\0' && !absl::ParseFlag(text, &option, &error)) {
    return Invalid("bad value ", Quoted(text), " in $", variable);
  }
  return absl::OkStatus();
}

// Leaves `model_folder` to the caller.
absl::StatusOr<ExecutorOptions> ExecutorOptionsFromFlags() {
  ExecutorOptions options{
      .random_weights = absl::GetFlag(FLAGS_random_weights),
      .device = absl::GetFlag(FLAGS_device),
      .backend = absl::GetFlag(FLAGS_backend),
      .dtype = absl::GetFlag(FLAGS_dtype),
      .threads = absl::GetFlag(FLAGS_threads),
      .max_step_tokens = absl::GetFlag(FLAGS_max_step_tokens),
      .kv_cache_bytes = absl::GetFlag(FLAGS_kv_cache_bytes).bytes,
      .tensor_parallel = absl::GetFlag(FLAGS_tensor_parallel),
      .expert_parallel = absl::GetFlag(FLAGS_expert_parallel),
      .expert_dispatch = absl::GetFlag(FLAGS_expert_dispatch),
      .reduce = absl::GetFlag(FLAGS_reduce),
  };
  RETURN_IF_ERROR(ReadFlagOrVariable(FLAGS_nodes, "LWS_GROUP_SIZE", options.nodes));
  RETURN_IF_ERROR(ReadFlagOrVariable(FLAGS_node_rank, "LWS_WORKER_INDEX", options.node_rank));
  RETURN_IF_ERROR(
      ReadFlagOrVariable(FLAGS_leader_address, "LWS_LEADER_ADDRESS", options.leader_address));
  return options;
}

absl::StatusOr<ExpertLayout> ParseExpertLayout(std::string_view name) {
  if (name == "auto") return ExpertLayout::kFromConfig;
  if (name == "rank_major") return ExpertLayout::kRankMajor;
  if (name == "grouped_by_expert") return ExpertLayout::kGroupedByExpert;
  return Invalid("--expert_lora_layout must be auto, rank_major or grouped_by_expert, not ",
                 Quoted(name));
}

absl::StatusOr<ServerOptions> ServerOptionsFromFlags() {
  ASSIGN_OR_RETURN(const ExpertLayout expert_layout,
                   ParseExpertLayout(absl::GetFlag(FLAGS_expert_lora_layout)));
  return ServerOptions{
      .grpc_address = absl::GetFlag(FLAGS_grpc_address),
      .model_name = absl::GetFlag(FLAGS_model),
      .adapter_dir = absl::GetFlag(FLAGS_adapter_dir),
      .adapter_cache_bytes = absl::GetFlag(FLAGS_adapter_cache_bytes).bytes,
      .expert_layout = expert_layout,
      .max_queued_prompts = absl::GetFlag(FLAGS_max_queued_prompts),
  };
}

absl::StatusOr<std::filesystem::path> FindModelFolder() {
  const bool random_weights = absl::GetFlag(FLAGS_random_weights);
  return ResolveModel(absl::GetFlag(FLAGS_model),
                      random_weights ? ModelFiles::kNoWeights : ModelFiles::kAll);
}

// Null if the model has none.
absl::StatusOr<std::unique_ptr<const Tokenizer>> LoadTokenizer(
    const std::filesystem::path& folder) {
  absl::StatusOr<std::unique_ptr<const Tokenizer>> tokenizer = Tokenizer::Load(folder);
  if (!absl::IsNotFound(tokenizer.status())) return tokenizer;
  spdlog::info("the model has no tokenizer.json, so prompts must be token ids");
  return nullptr;
}

absl::StatusOr<std::unique_ptr<Server>> Listen() {
  ASSIGN_OR_RETURN(const ServerOptions options, ServerOptionsFromFlags());
  // gRPC would log a taken port on its own, before the error that explains it.
  const absl::LogSeverityAtLeast level = absl::MinLogLevel();
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
  absl::StatusOr<std::unique_ptr<Server>> server = Server::Listen(options);
  absl::SetMinLogLevel(level);
  return server;
}

absl::Status RunLeader(ExecutorOptions options) {
  // Listening comes first: a taken port shows before a long download, and probes get an answer.
  ASSIGN_OR_RETURN(const std::unique_ptr<Server> server, Listen());
  ASSIGN_OR_RETURN(options.model_folder, FindModelFolder());
  ASSIGN_OR_RETURN(auto tokenizer, LoadTokenizer(options.model_folder));
  ASSIGN_OR_RETURN(auto executor, CreateExecutor(options));

  OnStopSignal([&server] { server->Shutdown(); });
  server->Serve(std::move(executor), std::move(tokenizer));
  absl::Status outcome = server->Wait();
  OnStopSignal([] {});
  return outcome;
}

absl::Status Serve(std::span<const std::string_view>) {
  if (absl::GetFlag(FLAGS_model).empty()) return Invalid("--model is required");
  ASSIGN_OR_RETURN(ExecutorOptions options, ExecutorOptionsFromFlags());

  spdlog::set_default_logger(spdlog::stderr_color_mt("loraplex"));
  spdlog::set_pattern("%Y-%m-%d %H:%M:%S.%e %^%l%$ %v");
  // Until there are clients nothing needs saving, and a download resumes on the next start.
  OnStopSignal([] {
    spdlog::info("stopped by a signal");
    std::_Exit(EXIT_SUCCESS);
  });

  if (options.node_rank == 0) return RunLeader(std::move(options));
  ASSIGN_OR_RETURN(options.model_folder, FindModelFolder());
  return RunWorker(options);
}

}  // namespace

Subcommand ServeSubcommand() {
  return {
      .name = "serve",
      .usage = "--model=DIR_OR_HUB_ID [flags]",
      .summary = "Serves a model and its adapters over gRPC.",
      .flags = FlagList(FLAGS_model, FLAGS_adapter_dir, FLAGS_grpc_address, FLAGS_random_weights,
                        FLAGS_device, FLAGS_backend, FLAGS_dtype, FLAGS_threads,
                        FLAGS_max_step_tokens, FLAGS_kv_cache_bytes, FLAGS_adapter_cache_bytes,
                        FLAGS_max_queued_prompts, FLAGS_expert_lora_layout, FLAGS_tensor_parallel,
                        FLAGS_expert_parallel, FLAGS_expert_dispatch, FLAGS_reduce, FLAGS_nodes,
                        FLAGS_node_rank, FLAGS_leader_address),
      .run = Serve,
  };
}

}  // namespace loraplex
