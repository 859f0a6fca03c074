#ifndef LORAPLEX_BACKENDS_EXECUTOR_OPTIONS_H_
#define LORAPLEX_BACKENDS_EXECUTOR_OPTIONS_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace loraplex {

// These have no effect on the CPU.
struct GpuOptions {
  // Room for the adapters in use, for all ranks of this process together. 0: a share of the free
  // memory.
  int64_t adapter_bytes = 0;
  // The most sequences in a step that replays a graph. 0: none does.
  int32_t max_graph_batch = 256;
  // Whether LoRA's shrink runs beside the base GEMM, on a stream of its own.
  bool side_stream = true;
};

// The strings are spelled as the flags of the same names are, and are checked at creation.
struct ExecutorOptions {
  std::filesystem::path model_folder;
  // Draws the weights instead of reading them, so that the folder needs only config.json.
  bool random_weights = false;
  std::string device = "auto";
  std::string backend = "tuned";
  std::string dtype = "auto";
  // "auto", which is `dtype`, or "fp8".
  std::string kv_cache_dtype = "auto";
  // For all ranks of this process together. 0: as many as its CPU quota allows.
  int threads = 0;
  // 0: the number that suits the device.
  int32_t max_step_tokens = 0;
  // For all ranks of this process together. 0: a share of the free memory.
  int64_t kv_cache_bytes = 0;
  // Set for a rank whose kv_cache_bytes are that share of the host's memory. A GPU takes its own.
  bool kv_cache_is_default = false;
  // Set for a rank: its share of the host's memory that was available before any rank loaded.
  int64_t host_memory_bytes = INT64_MAX;
  GpuOptions gpu;

  // The number of ranks, on all nodes together.
  int tensor_parallel = 1;
  // Gives each rank whole experts instead of a slice of each.
  bool expert_parallel = false;
  // With expert_parallel: "replicated" (all tokens on every rank) or "all_to_all".
  std::string expert_dispatch = "replicated";
  // "auto", "fused", "shared_memory" or "c10d".
  std::string reduce = "auto";
  int nodes = 1;
  int node_rank = 0;
  // HOST or HOST:PORT of node 0.
  std::string leader_address;
  // What the nodes prove to each other that they know. It may be empty only on loopback.
  std::string rank_secret;

  // Empty, "fp8", "w8a8", "w8a16" or "w4a16": quantizes a float checkpoint as it loads.
  std::string quantize;
  // The sample from which w8a8 works out its smoothing. Empty: random tokens.
  std::vector<int32_t> calibration_tokens;
  // For a checkpoint whose tool folded scales into it, the base that adapters were trained on.
  std::filesystem::path original_model;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_EXECUTOR_OPTIONS_H_
