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
#include "server/requests/prompt_constraint.h"
#include "server/requests/support/call_meter.h"
#include "server/requests/support/generate_options.h"
#include "server/requests/support/readings.h"
#include "server/requests/support/served_model.h"
#include "server/requests/support/strand.h"

namespace loraplex {

// A prompt that the engine can run. Its tokens and settings were worked out for the adapter
// versions that `lease` keeps in memory.
struct ReadyPrompt {
  SequenceRequest sequence;
  std::vector<std::string> stop_strings;
  AdapterLease lease;
  // The tokenizer of its tokens. It is null if the model has none.
  std::shared_ptr<const Tokenizer> tokenizer;
  std::string digest;
  // The words that name its adapters in an error. They are empty for the base model.
  std::string description;
  // This is a copy of CheckedPrompt::starts_text.
  bool starts_text = false;
  KeptText kept_text;
  // The memory that the preparer has charged in advance for the prompt's first outputs.
  int64_t reserved_bytes = 0;
  // Stop strings do not end an answer of up to this many tokens.
  int32_t min_tokens = 0;
  // Whether a grammar gives the text, which then lacks that of the stop token.
  bool has_grammar = false;
  AnswerReading reading;
  // The longest wait for its adapters. A prompt for the base model has none.
  Period lease_wait;
  // This means something only if the sequence has a readout.
  ReadingPlan reading_plan;
};

// Turns the request of a Generate call into prompts that are ready to run: checked, tokenized,
// with their grammars compiled and with their adapters in memory. The call's PromptRunner creates
// the preparer, calls Start(), and must end it with Stop().
//
// The preparer works on groups of prompts that name the same adapters. For each adapter id it holds
// a claim, which is the registry's record that an open call uses the id. To use a group's adapters
// it asks the registry for a lease, which keeps them in memory. It never waits for a lease while it
// holds another.
//
// It goes through the groups twice. The first pass checks the whole call, with one group's adapters
// leased at a time. The second pass hands over each prompt as soon as its adapters are in memory,
// and all prompts together if their adapters fit at once. If an adapter was replaced by another
// version in between, its prompts are checked again.
//
// Thread-safe, and no method blocks. The work runs on the model's input workers.
class PromptPreparer final : public std::enable_shared_from_this<PromptPreparer> {
 public:
  // The receiver is given each batch of ready prompts, in the call's order, or else the error that
  // ends the call. It must not block.
  using Receiver = std::function<void(absl::StatusOr<std::vector<ReadyPrompt>>)>;

  // The preparer charges each prompt to `memory` when it tokenizes the prompt. Once the whole call
  // has passed its checks, it takes the prompts' tokens from the tenant's bucket.
  PromptPreparer(ServedModel& model, const v1::GenerateRequest& request, GenerateOptions options,
                 std::shared_ptr<MemoryCharge> memory, Receiver receiver);

  void Start();

  // Hands the prompts at `indices` over once more, under new leases. The runner asks for this when
  // the engine gives prompts back before it has started them.
  void Retry(std::vector<int32_t> indices);

  // Gives up the preparer's claims and its places in the registry's queue. The owner must call it,
  // even after an error or after the last prompt.
  void Stop();

 private:
  struct Prompt {
    // This names the prompt's adapters, but keeps none of them in memory.
    CheckedPrompt checked;
    // The digest of the adapter mix for which the prompt was tokenized, once it has been.
    std::optional<std::string> digest;
    // These belong to the same mix.
    std::optional<PromptConstraint> constraint;
    AnswerReading reading;
    ReadingPlan reading_plan;
    size_t group = 0;
    int64_t reserved_bytes = 0;
  };

  // A group is the prompts that name the same adapter ids.
  struct Group {
    std::vector<AdapterRegistry::Claim> claims;
    // The indices of the group's prompts that have yet to be handed over.
    std::vector<int32_t> prompts;
    // The group's place in the registry's queue, while it waits for a lease.
    std::optional<AdapterRegistry::Ticket> ticket;
    // The group's lease, while it waits for a grammar or for the strand's next turn.
    std::optional<AdapterLease> paused_under;
    Period longest_wait;
  };

  using Step = absl::Status (PromptPreparer::*)(size_t group, AdapterLease lease);

  // Runs `task` on the strand, unless the preparer has failed or stopped.
  void Post(absl::AnyInvocable<absl::Status()> task);

  // These methods run as tasks on the strand.
  absl::Status CheckPrompts();
  absl::Status GroupAndClaim();
  void Lease(size_t group, Step next);
  absl::Status Check(size_t group, AdapterLease lease);
  absl::Status HandOver(size_t group, AdapterLease lease);
  // Binds the group's prompts and gets their grammars. Returns false if one must first be compiled,
  // or the strand's turn is over. After that, `again` runs with the same lease.
  absl::StatusOr<bool> BindGroup(size_t group, const AdapterLease& lease, Step again);
  absl::Status Resume(size_t group, Step again);
  absl::Status AdmitTokens() const;
  absl::Status TakeGrammar(int32_t index, const GrammarCache::Result& result);
  absl::StatusOr<AdapterMix> Bind(int32_t index, const AdapterLease& lease);
  absl::Status Tokenize(int32_t index, const AdapterMix& mix);
  absl::Status TokenizeToRead(int32_t index, const AdapterMix& mix);

  ServedModel& model_;
  // The request is copied, because the front may free its own once the call is aborted.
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
