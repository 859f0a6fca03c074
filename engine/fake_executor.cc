#include "engine/fake_executor.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <set>

#include "common/status_macros.h"

namespace loraplex {
namespace {

uint64_t Mix(uint64_t state, uint64_t value) {
  state = (state + value + 1) * 0x9e3779b97f4a7c15;
  return state ^ (state >> 31);
}

uint64_t KvOf(const std::string& adapter, int32_t token, int32_t position) {
  return Mix(Mix(std::hash<std::string>()(adapter), token), position);
}

int32_t TokenOf(uint64_t state) { return static_cast<int32_t>(state % FakeExecutor::kVocabSize); }

}  // namespace

std::vector<int32_t> FakeExecutor::Continuation(const std::string& adapter,
                                                std::vector<int32_t> prompt, int32_t count) {
  const size_t length = prompt.size() + count;
  uint64_t state = 0;
  for (int32_t position = 0; prompt.size() < length; ++position) {
    state = Mix(state, KvOf(adapter, prompt[position], position));
    if (position + 1 == std::ssize(prompt)) prompt.push_back(TokenOf(state));
  }
  return {prompt.end() - count, prompt.end()};
}

std::filesystem::path FakeExecutor::MakeAdapterDir(const std::vector<std::string>& names) {
  static int made = 0;
  const char* scratch = std::getenv("TEST_TMPDIR");
  std::filesystem::path directory = scratch ? scratch : std::filesystem::temp_directory_path();
  directory /= absl::StrCat("adapters", made++);
  std::filesystem::remove_all(directory);
  for (const std::string& name : names) {
    std::filesystem::create_directories(directory / name);
    std::ofstream(directory / name / "adapter_config.json") << "{}";
  }
  return directory;
}

FakeExecutor::FakeExecutor(const Options& options)
    : info_{.architecture = "fake",
            .vocab_size = kVocabSize,
            .max_positions = 4096,
            .eos_token_ids = {0},
            .max_step_tokens = options.max_step_tokens,
            .kv_blocks = options.kv_blocks,
            .kv_block_tokens = options.kv_block_tokens},
      paused_(options.paused),
      kv_(static_cast<size_t>(options.kv_blocks) * options.kv_block_tokens) {}

std::future<absl::StatusOr<StepResult>> FakeExecutor::Submit(StepPlan plan) {
  const std::lock_guard lock(mutex_);
  auto& step = queue_.emplace_back();
  step.first = std::move(plan);
  auto result = step.second.get_future();
  if (!paused_) RunOldest();
  changed_.notify_all();
  return result;
}

void FakeExecutor::RunOldest() {
  absl::StatusOr<StepResult> result = Run(queue_.front().first);
  health_ = result.status();
  if (result.ok()) previous_ = *result;
  queue_.front().second.set_value(std::move(result));
  queue_.pop_front();
}

absl::StatusOr<std::vector<std::string>> FakeExecutor::AdapterOfEachRow(
    const StepPlan& plan) const {
  std::vector<std::string> names(plan.tokens.size());
  std::set<AdapterHandle> seen;
  for (const AdapterSegment& segment : plan.segments) {
    if (!adapters_.contains(segment.adapter)) return Invalid("an adapter is not loaded");
    if (!seen.insert(segment.adapter).second) return Invalid("an adapter has two segments");
    for (int32_t i = 0; i < segment.num_rows; ++i) {
      names.at(segment.first_row + i) = adapters_.at(segment.adapter);
    }
  }
  return names;
}

absl::StatusOr<StepResult> FakeExecutor::Run(const StepPlan& plan) {
  RETURN_IF_ERROR(health_);
  if (plan.tokens.empty() || std::ssize(plan.tokens) > info_.max_step_tokens) {
    return Invalid("a step of ", plan.tokens.size(), " tokens");
  }
  if (std::set(plan.block_tables.begin(), plan.block_tables.end()).size() !=
      plan.block_tables.size()) {
    return Invalid("a block is in two tables");
  }
  if (!std::ranges::is_sorted(plan.head_rows, {}, &HeadRow::row)) return Invalid("head order");
  ASSIGN_OR_RETURN(const std::vector<std::string> adapters, AdapterOfEachRow(plan));

  std::vector<uint64_t> states;
  for (const SequenceRows& sequence : plan.sequences) {
    if (sequence.first_row != std::ssize(states)) return Invalid("sequence order");
    const auto slot = [&](int32_t position) -> uint64_t& {
      const int32_t size = info_.kv_block_tokens;
      return kv_.at(plan.block_tables.at(sequence.first_block + position / size) * size +
                    position % size);
    };
    for (int32_t row = sequence.first_row; row < sequence.first_row + sequence.num_rows; ++row) {
      int32_t token = plan.tokens.at(row);
      if (token < 0) token = previous_.head_rows.at(StandInToken(token)).token;
      slot(plan.positions.at(row)) = KvOf(adapters[row], token, plan.positions[row]);
      uint64_t& state = states.emplace_back();
      for (int32_t position = 0; position <= plan.positions[row]; ++position) {
        state = Mix(state, slot(position));
      }
    }
  }

  StepResult result{.experts_touched = kExpertsTouched};
  for (const HeadRow& row : plan.head_rows) {
    HeadResult& head = result.head_rows.emplace_back();
    head.finite = adapters.at(row.row) != "overflow";
    head.token = row.token == HeadRow::kSample ? TokenOf(states.at(row.row)) : row.token;
    if (row.logprob) head.logprob = Logprob(head.token, plan.positions[row.row] + 1);
    for (int32_t i = 0; i < row.top_logprobs; ++i) head.top.push_back({i, Logprob(i, 0)});
  }
  return result;
}

absl::Status FakeExecutor::Health() const {
  const std::lock_guard lock(mutex_);
  return health_;
}

absl::StatusOr<AdapterInfo> FakeExecutor::LoadAdapter(AdapterHandle handle,
                                                      const AdapterSource& source) {
  const std::string name = source.folder.filename().string();
  std::unique_lock lock(mutex_);
  ++loads_;
  changed_.wait(lock, [&] { return name != "slow" || slow_loads_allowed_; });
  if (source.max_bytes < kAdapterBytes) return absl::ResourceExhaustedError("too large");
  if (std::filesystem::is_empty(source.folder / "adapter_config.json")) {
    return Invalid("adapter_config.json: empty");
  }
  adapters_[handle] = name;
  changed_.notify_all();
  return AdapterInfo{.digest = "digest of " + name, .bytes = kAdapterBytes};
}

void FakeExecutor::UnloadAdapter(AdapterHandle handle) {
  const std::lock_guard lock(mutex_);
  adapters_.erase(handle);
  changed_.notify_all();
}

void FakeExecutor::AwaitQueuedSteps(int count) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return std::ssize(queue_) >= count; });
}

void FakeExecutor::FinishStep() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return !queue_.empty(); });
  RunOldest();
}

void FakeExecutor::Resume() {
  const std::lock_guard lock(mutex_);
  paused_ = false;
  while (!queue_.empty()) RunOldest();
}

void FakeExecutor::Break(absl::Status cause) {
  {
    const std::lock_guard lock(mutex_);
    health_ = std::move(cause);
  }
  Resume();
}

void FakeExecutor::AllowSlowLoads() {
  const std::lock_guard lock(mutex_);
  slow_loads_allowed_ = true;
  changed_.notify_all();
}

void FakeExecutor::AwaitLoaded(const std::vector<std::string>& names) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] {
    std::multiset<std::string> loaded;
    for (const auto& [handle, name] : adapters_) loaded.insert(name);
    return std::ranges::equal(loaded, names);
  });
}

int FakeExecutor::loads() const {
  const std::lock_guard lock(mutex_);
  return loads_;
}

}  // namespace loraplex
