#include "engine/batcher.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"

namespace loraplex {
namespace {

template <typename Container>
int32_t Size(const Container& container) {
  return static_cast<int32_t>(container.size());
}

}  // namespace

Batcher::Batcher(const ModelInfo& model)
    : scheduler_(model.max_step_tokens, model.kv_blocks, model.kv_block_tokens) {}

void Batcher::Add(Call call) {
  const auto open = std::make_shared<OpenCall>(std::move(call.sink), call.deadline);
  for (int32_t index = 0; index < Size(call.sequences); ++index) {
    const SequenceId id = next_id_++;
    Sequence& sequence = sequences_[id];
    sequence.call = open;
    sequence.index = index;
    sequence.request = std::move(call.sequences[index]);
    sequence.tokens = std::move(sequence.request.prompt);
    sequence.prompt_tokens = Size(sequence.tokens);
    sequence.next_head_position = sequence.request.prompt_logprobs ? 0 : sequence.prompt_tokens - 1;
    scheduler_.Add(id, sequence.prompt_tokens);
  }
}

void Batcher::Sweep(absl::Time now) {
  for (auto next = sequences_.begin(); next != sequences_.end();) {
    const auto sequence = next++;
    const OpenCall& call = *sequence->second.call;
    if (!call.sink->Wants(sequence->second.index)) {
      End(sequence);
    } else if (now >= call.deadline) {
      Fail(sequence, absl::DeadlineExceededError("the call's deadline has passed"));
    }
  }
}

std::optional<StepPlan> Batcher::Plan() {
  if (Size(in_flight_) == kMaxStepsInFlight) return std::nullopt;
  const std::vector<Chunk> chunks = scheduler_.Schedule();
  if (chunks.empty()) return std::nullopt;

  std::vector<std::pair<const Chunk*, Sequence*>> order;
  order.reserve(chunks.size());
  for (const Chunk& chunk : chunks) order.emplace_back(&chunk, &sequences_.at(chunk.id));
  std::ranges::stable_sort(order, {}, [](const auto& entry) { return entry.second->handle(); });

  StepPlan plan;
  StepInFlight& step = in_flight_.emplace_back();
  for (const auto& [chunk, sequence] : order) {
    AppendRows(*chunk, *sequence, plan, step);
    // This step samples its last token, so no later one is spent on it.
    if (Size(sequence->tokens) == sequence->max_length()) scheduler_.Remove(chunk->id);
  }
  step.only_decodes = plan.tokens.size() == plan.sequences.size();
  Count(plan);
  return plan;
}

void Batcher::AppendRows(const Chunk& chunk, Sequence& sequence, StepPlan& plan,
                         StepInFlight& step) {
  const int32_t first_row = Size(plan.tokens);
  plan.sequences.push_back({first_row, chunk.num_tokens, Size(plan.block_tables)});
  plan.block_tables.insert(plan.block_tables.end(), chunk.blocks.begin(), chunk.blocks.end());
  for (int32_t i = 0; i < chunk.num_tokens; ++i) {
    plan.tokens.push_back(sequence.tokens[chunk.first_position + i]);
    plan.positions.push_back(chunk.first_position + i);
  }
  if (sequence.request.adapter) {
    if (plan.segments.empty() || plan.segments.back().adapter != sequence.handle()) {
      plan.segments.push_back({.adapter = sequence.handle(), .first_row = first_row});
      step.adapters.push_back(sequence.request.adapter);
    }
    plan.segments.back().num_rows += chunk.num_tokens;
  }
  AppendHeadRows(chunk, sequence, plan, step);
}

void Batcher::AppendHeadRows(const Chunk& chunk, Sequence& sequence, StepPlan& plan,
                             StepInFlight& step) {
  const SequenceRequest& request = sequence.request;
  const int32_t row_of_position_zero = plan.sequences.back().first_row - chunk.first_position;
  while (sequence.next_head_position < chunk.first_position + chunk.num_tokens) {
    const int32_t position = sequence.next_head_position++;
    HeadRow head{.row = row_of_position_zero + position};
    if (position + 1 < sequence.prompt_tokens) {
      head.token = sequence.tokens[position + 1];
      head.logprob = true;
    } else {
      head.sampling = request.sampling;
      head.logprob = request.logprobs;
      head.top_logprobs = request.top_logprobs;
      sequence.tokens.push_back(StandInToken(Size(plan.head_rows)));
    }
    plan.head_rows.push_back(head);
    step.heads.push_back({chunk.id, position + 1});
  }
}

void Batcher::Count(const StepPlan& plan) {
  ++totals_.steps;
  totals_.computed_tokens += Size(plan.tokens);
  totals_.max_step_tokens = std::max(totals_.max_step_tokens, Size(plan.tokens));
  totals_.max_step_sequences = std::max(totals_.max_step_sequences, Size(plan.sequences));
  totals_.max_step_adapters = std::max(totals_.max_step_adapters, Size(plan.segments));
}

absl::Status Batcher::Commit(StepResult result) {
  const StepInFlight step = std::move(in_flight_.front());
  in_flight_.pop_front();
  if (result.head_rows.size() != step.heads.size()) {
    return absl::InternalError(absl::StrCat("the executor answered ", result.head_rows.size(),
                                            " of ", step.heads.size(), " head rows"));
  }
  if (step.only_decodes) {
    ++totals_.decode_steps;
    totals_.decode_experts_touched += result.experts_touched;
  }
  for (size_t i = 0; i < step.heads.size(); ++i) {
    const auto [id, position] = step.heads[i];
    const auto found = sequences_.find(id);
    if (found == sequences_.end()) continue;  // It ended after this step was planned.
    Sequence& sequence = found->second;
    HeadResult& head = result.head_rows[i];
    const bool in_prompt = position < sequence.prompt_tokens;
    if (!in_prompt) sequence.tokens[position] = head.token;
    const Ending ending = EndingAt(sequence, position, head);
    MarkForDelivery(sequence.call);
    sequence.call->events.push_back({sequence.index, in_prompt, std::move(head), ending});
    if (ending != Ending::kNone) End(found);
  }
  return absl::OkStatus();
}

Ending Batcher::EndingAt(const Sequence& sequence, int32_t position, const HeadResult& result) {
  if (!result.finite) return Ending::kNotFinite;
  if (position < sequence.prompt_tokens) return Ending::kNone;
  if (absl::c_linear_search(sequence.request.stop_tokens, result.token)) return Ending::kStopToken;
  return position + 1 == sequence.max_length() ? Ending::kLength : Ending::kNone;
}

void Batcher::FailAll(const absl::Status& status) {
  for (auto next = sequences_.begin(); next != sequences_.end();) Fail(next++, status);
}

void Batcher::MarkForDelivery(const std::shared_ptr<OpenCall>& call) {
  if (call->events.empty() && call->error.ok()) to_deliver_.push_back(call);
}

void Batcher::End(Sequences::iterator sequence) {
  scheduler_.Remove(sequence->first);
  sequences_.erase(sequence);
}

void Batcher::Fail(Sequences::iterator sequence, const absl::Status& status) {
  MarkForDelivery(sequence->second.call);
  sequence->second.call->error = status;
  End(sequence);
}

void Batcher::Deliver() {
  for (const std::shared_ptr<OpenCall>& call : to_deliver_) {
    if (!call->events.empty()) call->sink->OnTokens(std::exchange(call->events, {}));
    if (!call->error.ok()) call->sink->OnError(call->error);
  }
  to_deliver_.clear();
}

absl::Status Batcher::CheckIdle() const {
  if (sequences_.empty() && scheduler_.used_blocks() == 0) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("the idle engine holds ", sequences_.size(),
                                          " sequences and ", scheduler_.used_blocks(),
                                          " KV blocks"));
}

EngineStats Batcher::stats() const {
  EngineStats stats = totals_;
  stats.preemptions = scheduler_.preemptions();
  stats.waiting_sequences = scheduler_.waiting();
  stats.running_sequences = Size(sequences_) - scheduler_.waiting();
  stats.kv_blocks_used = scheduler_.used_blocks();
  return stats;
}

}  // namespace loraplex
