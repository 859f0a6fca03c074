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
#include "cli/gpu_flags.h"
#include "cli/model_flags.h"
#include "cli/quantization_flags.h"
#include "cli/shared_flags.h"
#include "cli/stop_signals.h"
#include "cli/terminal.h"
#include "common/status_macros.h"
#include "server/server.h"
#include "spdlog/spdlog.h"

using loraplex::ByteSize;
using loraplex::ExecutorOptions;
using loraplex::ServerOptions;

ABSL_FLAG(std::string, adapter_dir, "",
          "A folder of PEFT adapters: DIR/NAME is the adapter NAME, loaded on first use.");
ABSL_FLAG(std::string, adapter_manifest, "",
          "A JSON file of adapter ids, paths, pins and settings, read again when it changes.");
ABSL_FLAG(bool, allow_hub_adapters, false,
          "Lets LoadAdapter and the manifest name adapters on the Hugging Face hub.");
ABSL_FLAG(std::string, device, ExecutorOptions().device, "auto, cpu or cuda.");
ABSL_FLAG(std::string, backend, ExecutorOptions().backend,
          "tuned (the vector kernels) or reference (plain LibTorch).");
ABSL_FLAG(int, threads, ExecutorOptions().threads,
          "Compute threads. 0 is as many as the CPU quota allows.");
ABSL_FLAG(int32_t, max_step_tokens, ExecutorOptions().max_step_tokens,
          "The most prompt and output tokens in one step.");
ABSL_FLAG(ByteSize, kv_cache_bytes, {ExecutorOptions().kv_cache_bytes},
          "Memory for the KV cache, in bytes, KiB, MiB or GiB. 0 is a share of the free memory.");
ABSL_FLAG(bool, prefix_cache, ServerOptions().cache_prefixes,
          "Reuses the KV of prompts that start alike. --noprefix_cache turns it off.");
ABSL_FLAG(ByteSize, adapter_cache_bytes, {ServerOptions().adapter_cache_bytes},
          "Memory for loaded adapters. Idle ones are evicted to stay under it.");
ABSL_FLAG(int32_t, max_queued_prompts, ServerOptions().max_queued_prompts,
          "The most prompts accepted and not yet finished. A call beyond it is refused.");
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
      .gpu = GpuOptionsFromFlags(),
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

absl::StatusOr<ServerOptions> ServerOptionsFromFlags() {
  ASSIGN_OR_RETURN(const ExpertLayout expert_layout, ExpertLayoutFromFlag());
  return ServerOptions{
      .grpc_address = absl::GetFlag(FLAGS_grpc_address),
      .model_name = absl::GetFlag(FLAGS_model),
      .adapter_dir = absl::GetFlag(FLAGS_adapter_dir),
      .adapter_cache_bytes = absl::GetFlag(FLAGS_adapter_cache_bytes).bytes,
      .expert_layout = expert_layout,
      .adapter_manifest = absl::GetFlag(FLAGS_adapter_manifest),
      .resolve_hub_id = absl::GetFlag(FLAGS_allow_hub_adapters) ? &ResolveHubAdapter : nullptr,
      .cache_prefixes = absl::GetFlag(FLAGS_prefix_cache),
      .max_queued_prompts = absl::GetFlag(FLAGS_max_queued_prompts),
  };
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
  RETURN_IF_ERROR(ReadQuantizationFlags(options));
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

  SetUpLog();
  // Until there are clients nothing needs saving, and a download resumes on the next start.
  OnStopSignal([] {
    spdlog::info("stopped by a signal");
    std::_Exit(EXIT_SUCCESS);
  });

  if (options.node_rank == 0) return RunLeader(std::move(options));
  ASSIGN_OR_RETURN(options.model_folder, FindModelFolder());
  RETURN_IF_ERROR(ReadQuantizationFlags(options));
  return RunWorker(options);
}

}  // namespace

Subcommand ServeSubcommand() {
  return {
      .name = "serve",
      .usage = "--model=DIR_OR_HUB_ID [flags]",
      .summary = "Serves a model and its adapters over gRPC.",
      .flags = FlagList(
          FLAGS_model, FLAGS_adapter_dir, FLAGS_adapter_manifest, FLAGS_allow_hub_adapters,
          FLAGS_grpc_address, FLAGS_random_weights, FLAGS_device, FLAGS_backend, FLAGS_dtype,
          FLAGS_threads, FLAGS_max_step_tokens, FLAGS_kv_cache_bytes, FLAGS_prefix_cache,
          FLAGS_adapter_cache_bytes, FLAGS_max_queued_prompts, FLAGS_expert_lora_layout,
          FLAGS_tensor_parallel, FLAGS_expert_parallel, FLAGS_expert_dispatch, FLAGS_reduce,
          FLAGS_nodes, FLAGS_node_rank, FLAGS_leader_address, FLAGS_quantize,
          FLAGS_calibration_text, FLAGS_original_model, FLAGS_adapter_device_bytes,
          FLAGS_cuda_graph_batch, FLAGS_cuda_side_stream),
      .run = Serve,
  };
}

}  // namespace loraplex
