#include "server/requests/call_gate.h"

#include "server/requests/prompt_runner.h"

namespace loraplex {
namespace {

ScrapeScope ScopeOf(const Caller* caller, const Access& access) {
  if (caller == nullptr) return {.server = true, .adapter_ids = true, .all_tenants = true};
  const std::shared_ptr<const Tenant> tenant = access.Admit(*caller, Access::Right::kUse).tenant;
  // A tenant could leave out its key, and the server's totals would tell it of the others.
  if (!tenant) return {.server = !access.has_tenants_file()};
  return {.server = tenant->sees_server,
          .adapter_ids = tenant->sees_server,
          .all_tenants = tenant->is_admin,
          .tenant = tenant->name};
}

}  // namespace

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
  const ScrapeScope scope = ScopeOf(caller, access_);
  if (model == nullptr) return metrics_.Scrape(nullptr, memory_, scope);
  const ScrapedModel scraped{.info = model->executor->info(),
                             .engine = model->engine,
                             .adapters = model->adapters,
                             .queue = model->queue,
                             .adapter_cache_bytes = model->adapter_cache_bytes,
                             .manifest_errors = model->manifest_errors,
                             .uploads = model->uploads,
                             .upload_bytes = model->upload_bytes};
  return metrics_.Scrape(&scraped, memory_, scope);
}

}  // namespace loraplex
