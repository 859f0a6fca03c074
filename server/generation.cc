#include "server/generation.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

// Keeps short the run of tasks that a late wake-up brings.
constexpr size_t kMaxDeferredTasks = 32;

}  // namespace

Generation::Generation(ServedModel& model, Responder& responder, bool streaming,
                       absl::Time deadline)
    : model_(model), responder_(responder), deadline_(deadline), eager_(streaming) {}

void Generation::Start(const v1::GenerateRequest& request) {
  if (absl::Status count = CheckPromptCount(request); !count.ok()) return Abort(std::move(count));
  auto places = model_.queue.Take(request.prompts_size());
  if (!places.ok()) return Abort(places.status());
  // A copy, because an abort lets the transport free the request while it is being checked.
  model_.InputWorkers(request.ByteSizeLong())
      .Post([self = shared_from_this(), request, places = *std::move(places)]() mutable {
        self->Check(request, std::move(places));
      });
}

void Generation::Abort(absl::Status status) {
  ended_ = true;
  Enqueue([this, status = std::move(status)] { Finish(status); });
}

bool Generation::Wants(int32_t index) const { return !ended_ && !prompt_ended_[index]; }

void Generation::OnTokens(std::vector<TokenEvent> events) {
  const auto ends = [](const TokenEvent& event) { return event.ending != Ending::kNone; };
  const bool urgent = eager_ || std::ranges::any_of(events, ends);
  Enqueue([this, events = std::move(events)] { Emit(events); }, urgent);
}

void Generation::Check(const v1::GenerateRequest& request, std::vector<QueueLimit::Place> places) {
  std::vector<Prompt> prompts(places.size());
  for (int i = 0; i < request.prompts_size(); ++i) {
    if (ended_) return;
    absl::StatusOr<CheckedPrompt> checked = CheckPrompt(request, i, model_);
    if (!checked.ok()) {
      places.clear();  // Before the client can send another call.
      return Abort(checked.status());
    }
    prompts[i].checked = *std::move(checked);
  }
  for (size_t i = 0; i < prompts.size(); ++i) prompts[i].place = std::move(places[i]);
  Enqueue([this, prompts = std::move(prompts)]() mutable { Begin(std::move(prompts)); });
}

void Generation::Enqueue(WorkerPool::Task task, bool urgent) {
  const std::lock_guard lock(mutex_);
  if (finished_) return;
  tasks_.push_back(std::move(task));
  if (running_ || (!urgent && tasks_.size() < kMaxDeferredTasks)) return;
  running_ = true;
  model_.output_workers.Post([self = shared_from_this()] { self->RunTasks(); });
}

void Generation::RunTasks() {
  while (WorkerPool::Task task = NextTask()) task();
}

WorkerPool::Task Generation::NextTask() {
  const std::lock_guard lock(mutex_);
  running_ = !tasks_.empty();
  if (!running_) return nullptr;
  WorkerPool::Task task = std::move(tasks_.front());
  tasks_.pop_front();
  return task;
}

void Generation::Begin(std::vector<Prompt> prompts) {
  prompts_ = std::move(prompts);
  // First, so that loading one of the call's adapters does not evict another.
  for (Prompt& prompt : prompts_) {
    const std::string& id = prompt.checked.adapter_id;
    if (!id.empty()) prompt.adapter = model_.adapters.TryAcquire(id);
  }
  AcquireAdaptersFrom(0);
}

// One at a time, so that a call with many cold adapters takes turns with other calls.
void Generation::AcquireAdaptersFrom(size_t index) {
  const auto is_ready = [](const Prompt& prompt) {
    return prompt.adapter || prompt.checked.adapter_id.empty();
  };
  while (index < prompts_.size() && is_ready(prompts_[index])) ++index;
  if (index == prompts_.size()) return Submit();

  model_.adapters.Acquire(
      prompts_[index].checked.adapter_id,
      [this, self = shared_from_this(), index](absl::StatusOr<AdapterLease> lease) {
        if (!lease.ok())
          return Abort(WithContext(lease.status(), PromptField(index, "adapter_id")));
        Enqueue([this, index, lease = *std::move(lease)]() mutable {
          prompts_[index].adapter = std::move(lease);
          AcquireAdaptersFrom(index + 1);
        });
      });
}

void Generation::Submit() {
  Call call{.deadline = deadline_, .sink = shared_from_this()};
  for (Prompt& prompt : prompts_) {
    CheckedPrompt& checked = prompt.checked;
    eager_ = eager_ || !checked.stop_strings.empty();
    if (model_.tokenizer)
      prompt.decoder.emplace(*model_.tokenizer, std::move(checked.stop_strings));
    prompt.prompt_tokens = static_cast<int32_t>(checked.sequence.prompt.size());
    prompt.logprobs = checked.sequence.logprobs;
    if (prompt.adapter) checked.sequence.adapter = *prompt.adapter;
    call.sequences.push_back(std::move(checked.sequence));
  }
  open_prompts_ = prompts_.size();
  prompt_ended_ = std::vector<std::atomic<bool>>(prompts_.size());
  if (const absl::Status status = model_.engine.Submit(std::move(call)); !status.ok()) {
    Finish(status);
  }
}

void Generation::Emit(const std::vector<TokenEvent>& events) {
  std::vector<v1::Output> outputs;
  for (const TokenEvent& event : events) {
    // The engine runs on for a step or two before it hears of a stop string.
    if (prompt_ended_[event.index]) continue;
    if (event.ending == Ending::kNotFinite) return Finish(NotFinite(event.index));
    if (outputs.empty() || outputs.back().index() != event.index) {
      v1::Output& output = outputs.emplace_back();
      output.set_index(event.index);
      if (const AdapterLease& adapter = prompts_[event.index].adapter) {
        output.set_adapter_digest((*adapter)->info.digest);
      }
    }
    if (event.in_prompt) {
      outputs.back().add_prompt_logprobs(event.result.logprob);
    } else {
      Record(event, outputs.back());
    }
  }
  if (!outputs.empty()) responder_.Send(std::move(outputs));
  if (open_prompts_ == 0) Finish(absl::OkStatus());
}

void Generation::Record(const TokenEvent& event, v1::Output& output) {
  Prompt& prompt = prompts_[event.index];
  const HeadResult& result = event.result;
  ++prompt.completion_tokens;
  output.add_token_ids(result.token);
  if (prompt.logprobs) output.add_logprobs(result.logprob);
  if (!result.top.empty()) {
    v1::TopLogprobs& top = *output.add_top_logprobs();
    for (const auto& [token, logprob] : result.top) {
      top.add_token_ids(token);
      top.add_logprobs(logprob);
    }
  }

  bool stopped = event.ending == Ending::kStopToken;
  if (prompt.decoder) {
    output.mutable_text()->append(prompt.decoder->Push(result.token));
    if (event.ending != Ending::kNone) output.mutable_text()->append(prompt.decoder->Finish());
    stopped = stopped || prompt.decoder->stopped();
  }
  if (!stopped && event.ending == Ending::kNone) return;

  output.set_finish_reason(stopped ? v1::FINISH_REASON_STOP : v1::FINISH_REASON_LENGTH);
  output.mutable_usage()->set_prompt_tokens(prompt.prompt_tokens);
  output.mutable_usage()->set_completion_tokens(prompt.completion_tokens);
  prompt = {};  // Gives back its place and its adapter before the client hears.
  prompt_ended_[event.index] = true;
  --open_prompts_;
}

absl::Status Generation::NotFinite(size_t index) const {
  constexpr std::string_view kSymptom = " gave logits that are not finite";
  const std::string& id = prompts_[index].checked.adapter_id;
  if (id.empty()) {
    return absl::InternalError(absl::StrCat("prompts[", index, "]: the base model", kSymptom));
  }
  return Invalid(PromptField(index, "adapter_id: "), DescribeAdapter(id), kSymptom);
}

void Generation::Finish(const absl::Status& status) {
  ended_ = true;
  prompts_.clear();
  {
    const std::lock_guard lock(mutex_);
    finished_ = true;
    tasks_.clear();
  }
  responder_.End(status);
}

}  // namespace loraplex
