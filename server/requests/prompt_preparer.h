#ifndef LORAPLEX_SERVER_REQUESTS_PROMPT_PREPARER_H_
#define LORAPLEX_SERVER_REQUESTS_PROMPT_PREPARER_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/adapters/adapter_registry.h"
#include "loraplex/v1/inference.pb.h"
#include "server/ops/memory_budget.h"
#include "server/requests/prompt_checks.h"
#include "server/requests/support/generate_options.h"
#include "server/requests/support/served_model.h"
#include "server/requests/support/strand.h"

namespace loraplex {

// A prompt that the engine can run. All of it belongs to the versions that `lease` holds.
struct ReadyPrompt {
  SequenceRequest sequence;
  std::vector<std::string> stop_strings;
  AdapterLease lease;
  // May be null.
  std::shared_ptr<const Tokenizer> tokenizer;
  std::string digest;
  // Names its adapters in an error. Empty for the base model.
  std::string description;
  // As in CheckedPrompt.
  bool starts_text = false;
  // What the preparer has charged for its first outputs.
  int64_t reserved_bytes = 0;
};

// Takes a Generate call from its request to prompts that are ready to run.
//
// First it checks the whole call, for which it reads one prompt's adapters at a time. Then it hands
// over each prompt as soon as its adapters are in memory: all together, if they fit. It never waits
// for a lease while it holds another. A prompt whose adapter has become another version meanwhile
// is checked again.
//
// Thread-safe, and no method blocks. The work runs on the model's input workers.
class PromptPreparer final : public std::enable_shared_from_this<PromptPreparer> {
 public:
  // Gets prompts in the call's order, or the error that ends the call. Must not block.
  using Receiver = std::function<void(absl::StatusOr<std::vector<ReadyPrompt>>)>;

  // It adds each prompt to `memory` as it is tokenized.
  PromptPreparer(ServedModel& model, const v1::GenerateRequest& request, GenerateOptions options,
                 std::shared_ptr<MemoryCharge> memory, Receiver receiver);

  void Start();

  // Hands these prompts over once more, under new leases.
  void Retry(std::vector<int32_t> indices);

  // Must end every preparer. Gives up its claims and its places in the registry's queue.
  void Stop();

 private:
  struct Prompt {
    // Holds no adapter.
    CheckedPrompt checked;
    // What its tokens were checked for.
    std::optional<std::string> digest;
    size_t group = 0;
    int64_t reserved_bytes = 0;
  };

  // The prompts that name the same ids.
  struct Group {
    std::vector<AdapterRegistry::Claim> claims;
    // Those that are not handed over.
    std::vector<int32_t> prompts;
    std::optional<AdapterRegistry::Ticket> ticket;
  };

  using Step = absl::Status (PromptPreparer::*)(size_t group, AdapterLease lease);

  // Runs `task` on the strand, unless the preparer has failed or stopped.
  void Post(absl::AnyInvocable<absl::Status()> task);

  // These run as tasks.
  absl::Status CheckAndGroup();
  void Lease(size_t group, Step next);
  absl::Status Check(size_t group, AdapterLease lease);
  absl::Status HandOver(size_t group, AdapterLease lease);
  absl::StatusOr<AdapterMix> Bind(int32_t index, const AdapterLease& lease);
  absl::Status Tokenize(int32_t index, const AdapterMix& mix);

  ServedModel& model_;
  // A copy, because an abort lets the transport free the request.
  const v1::GenerateRequest request_;
  const GenerateOptions options_;
  const std::shared_ptr<MemoryCharge> memory_;
  const Receiver receiver_;
  std::atomic<bool> ended_ = false;
  Strand strand_;

  std::vector<Prompt> prompts_;
  std::vector<Group> groups_;
  std::vector<ReadyPrompt> ready_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_PROMPT_PREPARER_H_
