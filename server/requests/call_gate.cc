#include "server/requests/call_gate.h"

#include "server/requests/prompt_runner.h"

namespace loraplex {

void CallGate::Open(ServedModel& model) {
  const std::lock_guard lock(mutex_);
  model_ = &model;
  refusal_ = absl::OkStatus();
}

void CallGate::Refuse(const absl::Status& reason) {
  const std::lock_guard lock(mutex_);
  refusal_ = reason;
}

void CallGate::Abort(const absl::Status& reason) {
  const std::lock_guard lock(mutex_);
  refusal_ = abortion_ = reason;
  for (PromptRunner* runner : runners_) runner->Abort(reason);
}

bool CallGate::AwaitIdle(absl::Duration timeout) {
  std::unique_lock lock(mutex_);
  return idle_.wait_for(lock, absl::ToChronoNanoseconds(timeout),
                        [this] { return open_calls_ == 0; });
}

std::string CallGate::Scrape(const Caller* caller) {
  std::unique_lock lock(mutex_);
  const ServedModel* model = model_;
  lock.unlock();
  const bool with_adapter_ids = caller == nullptr || access_.CheckUse(*caller).ok();
  if (model == nullptr) return metrics_.Scrape(nullptr, memory_, with_adapter_ids);
  const ScrapedModel scraped{.info = model->executor->info(),
                             .engine = model->engine,
                             .adapters = model->adapters,
                             .queue = model->queue,
                             .adapter_cache_bytes = model->adapter_cache_bytes,
                             .manifest_errors = model->manifest_errors};
  return metrics_.Scrape(&scraped, memory_, with_adapter_ids);
}

}  // namespace loraplex
