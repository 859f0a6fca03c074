#include "backends/parallel/layout.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/loopback.h"
#include "common/printable.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxGraphBatch = 1024;
constexpr int64_t kMaxDefaultKvBytes = int64_t{4} << 30;

absl::StatusOr<ReducePath> ParseReduce(std::string_view name) {
  if (name == "auto") return ReducePath::kAuto;
  if (name == "fused") return ReducePath::kFused;
  if (name == "shared_memory") return ReducePath::kSharedMemory;
  if (name == "c10d") return ReducePath::kC10d;
  return Invalid("--reduce must be auto, fused, shared_memory or c10d, not ", InQuotes(name));
}

absl::Status ParseLeaderAddress(std::string_view address, Layout& layout) {
  std::string_view host = address;
  int port = kDefaultLeaderPort;
  bool valid = true;
  // An IPv6 address has colons of its own, so it takes a port only in brackets.
  if (std::ranges::count(address, ':') == 1 || absl::StrContains(address, "]:")) {
    host = address.substr(0, address.rfind(':'));
    valid = absl::SimpleAtoi(address.substr(host.size() + 1), &port);
  }
  if (absl::ConsumePrefix(&host, "[")) valid &= absl::ConsumeSuffix(&host, "]");
  valid &= !host.empty() && std::ranges::all_of(host, [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains(".-_:", c);
  });
  if (!valid || port < 1 || port > UINT16_MAX) {
    return Invalid(
        "with --nodes above 1, --leader_address must be node 0's HOST or HOST:PORT, not ",
        InQuotes(address));
  }
  layout.leader_host = host;
  layout.leader_port = port;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Layout> PlanLayout(const ExecutorOptions& options, int usable_cpus,
                                  int64_t available_memory) {
  Layout layout = {
      .ranks = options.tensor_parallel == 1 ? options.nodes : options.tensor_parallel,
      .nodes = options.nodes,
      .node_rank = options.node_rank,
      .rank_options = options,
  };
  if (layout.nodes < 1 || layout.nodes > kMaxRanks) {
    return Invalid("--nodes must be from 1 to ", kMaxRanks, ", not ", layout.nodes);
  }
  if (layout.node_rank < 0 || layout.node_rank >= layout.nodes) {
    return Invalid("--node_rank must be from 0 to ", layout.nodes - 1,
                   " with --nodes=", layout.nodes, ", not ", layout.node_rank);
  }
  if (layout.ranks < 1 || layout.ranks > kMaxRanks) {
    return Invalid("--tensor_parallel must be from 1 to ", kMaxRanks, ", not ", layout.ranks);
  }
  if (layout.ranks % layout.nodes != 0) {
    return Invalid("--tensor_parallel=", layout.ranks,
                   " counts the ranks of all nodes, so it must ",
                   "be a multiple of --nodes: ", layout.nodes, ", ", 2 * layout.nodes, ", ",
                   3 * layout.nodes, " and so on");
  }
  if (options.expert_dispatch != "replicated" && options.expert_dispatch != "all_to_all") {
    return Invalid("--expert_dispatch must be replicated or all_to_all, not ",
                   InQuotes(options.expert_dispatch));
  }
  if (options.expert_dispatch == "all_to_all" && !options.expert_parallel) {
    return Invalid("--expert_dispatch=all_to_all needs --expert_parallel");
  }
  if (options.max_step_tokens < 0) return Invalid("--max_step_tokens must not be negative");
  if (options.threads < 0 || options.threads > kMaxThreads) {
    return Invalid("--threads must be from 0 to ", kMaxThreads, ", not ", options.threads);
  }
  if (options.kv_cache_bytes < 0) return Invalid("--kv_cache_bytes must not be negative");
  if (options.gpu.max_graph_batch < 0 || options.gpu.max_graph_batch > kMaxGraphBatch) {
    return Invalid("--cuda_graph_batch must be from 0 to ", kMaxGraphBatch);
  }
  ASSIGN_OR_RETURN(layout.reduce, ParseReduce(options.reduce));
  if (layout.nodes > 1) {
    RETURN_IF_ERROR(ParseLeaderAddress(options.leader_address, layout));
    if (options.rank_secret.empty() && !IsLoopbackHost(layout.leader_host)) {
      return Invalid(
          "--leader_address is not loopback, and whoever joins there sees every prompt; ",
          "give all nodes the same --rank_secret_file, such as `openssl rand -hex 32` "
          "writes");
    }
  }

  const int threads = options.threads > 0 ? options.threads : usable_cpus;
  const int64_t kv_bytes = options.kv_cache_bytes > 0
                               ? options.kv_cache_bytes
                               : std::min(available_memory / 4, kMaxDefaultKvBytes);
  layout.rank_options.tensor_parallel = layout.ranks;
  layout.rank_options.threads = std::max(threads / layout.local_ranks(), 1);
  layout.rank_options.kv_cache_bytes = std::max<int64_t>(kv_bytes / layout.local_ranks(), 1);
  layout.rank_options.kv_cache_is_default = options.kv_cache_bytes == 0;
  layout.rank_options.host_memory_bytes = available_memory / layout.local_ranks();
  layout.rank_options.gpu.adapter_bytes =
      (options.gpu.adapter_bytes + layout.local_ranks() - 1) / layout.local_ranks();
  return layout;
}

std::string JoinHostPort(const std::string& host, uint16_t port) {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

}  // namespace loraplex
