#include "engine/fake_kv_cache.h"

#include <algorithm>
#include <optional>

#include "common/status_macros.h"

namespace loraplex {
namespace {

uint64_t NextState(uint64_t state, uint64_t input, bool long_context) {
  state = (state + input + 1 + long_context) * 0x9e3779b97f4a7c15;
  return state ^ (state >> 31);
}

// Returns a group in which a row reads the one before it. Without one, only a recurrent state
// carries over.
std::optional<int32_t> GroupThatLooksBack(const ModelInfo& model) {
  for (int32_t group = 0; group < std::ssize(model.cache_groups); ++group) {
    if (model.cache_groups[group].window != 1) return group;
  }
  return std::nullopt;
}

// Returns the Slot::group of a recurrent state's block.
int32_t GroupOfPart(int32_t part) { return -2 - part; }

}  // namespace

uint64_t FakeKvCache::StateOf(const ModelInfo& model, std::span<const uint64_t> inputs,
                              int64_t later_tokens) {
  const bool long_context = model.short_context_tokens > 0 &&
                            std::ssize(inputs) + later_tokens > model.short_context_tokens;
  uint64_t state = 0;
  const bool remembers = model.state_blocks > 0 || GroupThatLooksBack(model);
  for (const uint64_t input : remembers ? inputs : inputs.last(1)) {
    state = NextState(state, input, long_context);
  }
  return state;
}

FakeKvCache::FakeKvCache(const ModelInfo& model)
    : model_(model), slots_(static_cast<size_t>(model.kv_blocks) * model.kv_block_tokens) {}

int32_t FakeKvCache::FirstPositionRead(int32_t group, int32_t position) const {
  const int32_t window = model_.cache_groups[group].window;
  return window == 0 ? 0 : std::max(position + 1 - window, 0);
}

FakeKvCache::Slot& FakeKvCache::SlotAt(const StepPlan& plan, const SequenceRows& sequence,
                                       int32_t group, int32_t position) {
  const int32_t size = model_.kv_block_tokens;
  return slots_[plan.block_tables[group][sequence.first_block + position / size] * size +
                position % size];
}

absl::Status FakeKvCache::CheckTables(const StepPlan& plan, std::vector<int>& users,
                                      std::vector<int32_t>& written) const {
  if (plan.block_tables.size() != model_.cache_groups.size()) return Invalid("a table is missing");
  const int32_t size = model_.kv_block_tokens;
  for (int32_t group = 0; group < std::ssize(plan.block_tables); ++group) {
    const std::vector<int32_t>& table = plan.block_tables[group];
    if (table.size() != plan.block_tables[0].size()) return Invalid("the tables differ in length");
    for (const SequenceRows& sequence : plan.sequences) {
      const int32_t first = plan.positions.at(sequence.first_row);
      for (int32_t i = 0; i * size < first + sequence.num_rows; ++i) {
        const int32_t block = table.at(sequence.first_block + i);
        if (i < FirstPositionRead(group, first) / size) {
          if (block != kNoBlock) return Invalid("a table names a block behind the window");
          continue;
        }
        if (block < 0 || block >= model_.kv_blocks) return Invalid("a row reads block ", block);
        ++users[block];
        if (i >= first / size) written.push_back(block);
      }
    }
  }
  return absl::OkStatus();
}

absl::Status FakeKvCache::CheckRecurrent(const StepPlan& plan, std::vector<int>& users,
                                         std::vector<int32_t>& written) const {
  if (plan.written_states.size() != (model_.state_blocks > 0 ? plan.tokens.size() : 0)) {
    return Invalid("written_states has ", plan.written_states.size(), " entries");
  }
  if (model_.state_blocks == 0) return absl::OkStatus();
  const auto use = [&](int32_t state, bool writes, bool counts) {
    for (int32_t part = 0; state != kNoState && part < model_.state_blocks; ++part) {
      const int32_t block = plan.state_blocks.at(state + part);
      users.at(block) += counts;
      if (writes) written.push_back(block);
    }
  };
  for (const SequenceRows& sequence : plan.sequences) {
    use(sequence.read_state, /*writes=*/false, /*counts=*/true);
    const int32_t last_row = sequence.first_row + sequence.num_rows - 1;
    for (int32_t row = sequence.first_row; row <= last_row; ++row) {
      const bool in_place = row == last_row && plan.written_states[row] == sequence.read_state;
      use(plan.written_states[row], /*writes=*/true, /*counts=*/!in_place);
    }
  }
  return absl::OkStatus();
}

absl::Status FakeKvCache::CheckBlocks(const StepPlan& plan) const {
  std::vector<int> users(model_.kv_blocks);
  std::vector<int32_t> written;
  RETURN_IF_ERROR(CheckTables(plan, users, written));
  RETURN_IF_ERROR(CheckRecurrent(plan, users, written));
  for (const int32_t block : written) {
    if (users[block] > 1) return Invalid("a block that is written is in two tables or states");
  }
  return absl::OkStatus();
}

std::span<FakeKvCache::Slot> FakeKvCache::SlotsOf(int32_t block) {
  const size_t size = model_.kv_block_tokens;
  return std::span(slots_).subspan(block * size, size);
}

absl::StatusOr<uint64_t> FakeKvCache::ReadRecurrent(const StepPlan& plan,
                                                    const SequenceRows& sequence) {
  const int32_t first = plan.positions.at(sequence.first_row);
  if ((first == 0) != (sequence.read_state == kNoState)) {
    return Invalid("position ", first, " reads state ", sequence.read_state);
  }
  if (first == 0) return 0;
  const uint64_t state = SlotsOf(plan.state_blocks[sequence.read_state])[0].state;
  for (int32_t part = 0; part < model_.state_blocks; ++part) {
    for (const Slot& slot : SlotsOf(plan.state_blocks[sequence.read_state + part])) {
      if (slot.group != GroupOfPart(part) || slot.position != first - 1 || slot.state != state ||
          slot.long_context != sequence.long_context) {
        return Invalid("position ", first, " finds another state in its block ", part);
      }
    }
  }
  return state;
}

void FakeKvCache::WriteRecurrent(const StepPlan& plan, const SequenceRows& sequence, int32_t row,
                                 uint64_t state) {
  if (plan.written_states[row] == kNoState) return;
  for (int32_t part = 0; part < model_.state_blocks; ++part) {
    std::ranges::fill(
        SlotsOf(plan.state_blocks[plan.written_states[row] + part]),
        Slot{GroupOfPart(part), plan.positions[row], sequence.long_context, 0, state});
  }
}

absl::Status FakeKvCache::CheckReads(const StepPlan& plan, const SequenceRows& sequence,
                                     int32_t position, uint64_t state) {
  for (int32_t group = 0; group < std::ssize(plan.block_tables); ++group) {
    uint64_t expected = state;
    for (int32_t read = position; read >= FirstPositionRead(group, position); --read) {
      const Slot& slot = SlotAt(plan, sequence, group, read);
      if (slot.group != group || slot.position != read || slot.state != expected ||
          slot.long_context != sequence.long_context) {
        return Invalid("in group ", group, ", position ", position, " finds other KV at ", read);
      }
      expected = slot.state_before;
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<uint64_t>> FakeKvCache::Run(const StepPlan& plan,
                                                       std::span<const uint64_t> inputs) {
  RETURN_IF_ERROR(CheckBlocks(plan));
  const bool is_recurrent = model_.state_blocks > 0;
  const std::optional<int32_t> looks_back = GroupThatLooksBack(model_);
  std::vector<uint64_t> states;
  for (const SequenceRows& sequence : plan.sequences) {
    if (sequence.first_row != std::ssize(states)) return Invalid("sequence order");
    uint64_t before = 0;
    if (is_recurrent) {
      ASSIGN_OR_RETURN(before, ReadRecurrent(plan, sequence));
    }
    for (int32_t i = 0; i < sequence.num_rows; ++i) {
      const int32_t position = plan.positions.at(sequence.first_row + i);
      if (position != plan.positions[sequence.first_row] + i) return Invalid("position order");
      if (!is_recurrent && looks_back && position > 0) {
        before = SlotAt(plan, sequence, *looks_back, position - 1).state;
      }
      states.push_back(NextState(before, inputs[states.size()], sequence.long_context));
      for (int32_t group = 0; group < std::ssize(plan.block_tables); ++group) {
        SlotAt(plan, sequence, group, position) = {group, position, sequence.long_context, before,
                                                   states.back()};
      }
      if (!is_recurrent) continue;
      before = states.back();
      WriteRecurrent(plan, sequence, sequence.first_row + i, before);
    }
  }
  for (const SequenceRows& sequence : plan.sequences) {
    for (int32_t row = sequence.first_row; row < sequence.first_row + sequence.num_rows; ++row) {
      RETURN_IF_ERROR(CheckReads(plan, sequence, plan.positions[row], states[row]));
    }
  }
  return states;
}

}  // namespace loraplex
