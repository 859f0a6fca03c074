#include "server/core.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "absl/random/random.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "common/printable.h"
#include "server/log.h"
#include "server/memory_costs.h"

namespace loraplex {
namespace {

std::string RequestId(std::string_view given) {
  constexpr size_t kMaxBytes = 128;
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.' || c == ':';
  };
  if (!given.empty() && given.size() <= kMaxBytes && std::ranges::all_of(given, is_plain)) {
    return std::string(given);
  }
  thread_local absl::BitGen random;
  return absl::StrFormat("%016x%016x", absl::Uniform<uint64_t>(random),
                         absl::Uniform<uint64_t>(random));
}

}  // namespace

void Core::Open(ServedModel& model) {
  const std::lock_guard lock(mutex_);
  model_ = &model;
  refusal_ = absl::OkStatus();
}

void Core::Refuse(const absl::Status& reason) {
  const std::lock_guard lock(mutex_);
  refusal_ = reason;
}

void Core::Abort(const absl::Status& reason) {
  const std::lock_guard lock(mutex_);
  refusal_ = abortion_ = reason;
  for (Generation* generation : generations_) generation->Abort(reason);
}

bool Core::AwaitIdle(absl::Duration timeout) {
  std::unique_lock lock(mutex_);
  return idle_.wait_for(lock, absl::ToChronoNanoseconds(timeout),
                        [this] { return open_calls_ == 0; });
}

std::string Core::Scrape(const Caller* caller) {
  std::unique_lock lock(mutex_);
  const ServedModel* model = model_;
  lock.unlock();
  return metrics_.Scrape(model, memory_, caller == nullptr || access_.CheckUse(*caller).ok());
}

ClientCall::ClientCall(Core& core, Method method, const Caller& caller)
    : core_(core),
      method_(method),
      id_(RequestId(caller.request_id)),
      arrival_(absl::Now()),
      cache_scope_(core.share_prefix_cache_ ? "" : core.access_.IdentityOf(caller)),
      memory_(std::make_shared<MemoryCharge>(core.memory_)),
      refusal_(method.kind == Method::Kind::kChangeAdapters ? core.access_.CheckChange(caller)
                                                            : core.access_.CheckUse(caller)) {
  const std::lock_guard lock(core_.mutex_);
  core_.refusals_ += !core_.refusal_.ok();
  refusal_.Update(core_.refusal_);
  if (refusal_.ok()) refusal_ = memory_->Add(kCallBytes);
  if (!refusal_.ok()) return;
  model_ = core_.model_;
  ++core_.open_calls_;
}

ClientCall::~ClientCall() {
  // No error's message is logged, since it may quote the prompt.
  const std::string code = absl::StatusCodeToString(code_);
  std::vector<LogField> fields = {
      {"request_id", id_},
      {"method", method_.name},
      {"code", code},
      {"seconds", std::round(absl::ToDoubleMilliseconds(absl::Now() - arrival_)) / 1000}};
  if (generation_) {
    const TokenCounts& counts = generation_->counts();
    fields.insert(fields.end(), {{"prompt_tokens", counts.prompt},
                                 {"cached_tokens", counts.cached},
                                 {"output_tokens", counts.output}});
    if (!adapter_.empty()) fields.push_back({"adapter", adapter_});
  }
  const bool is_routine = method_.kind == Method::Kind::kRead && code_ == absl::StatusCode::kOk;
  LogWithFields(is_routine ? LogLevel::kDebug : LogLevel::kInfo, "request", fields);

  if (model_ == nullptr) return;
  const std::lock_guard lock(core_.mutex_);
  core_.generations_.erase(generation_.get());
  if (--core_.open_calls_ == 0) core_.idle_.notify_all();
}

absl::Status ClientCall::Check() const {
  const std::lock_guard lock(core_.mutex_);
  return refusal_.ok() ? core_.abortion_ : refusal_;
}

void ClientCall::Generate(const v1::GenerateRequest& request, Responder& responder,
                          GenerateOptions options) {
  if (!refusal_.ok()) return responder.End(refusal_);
  if (!request.prompts().empty()) {
    adapter_ = absl::StrReplaceAll(Printable(request.prompts(0).adapter_id()), {{" ", "\\x20"}});
  }
  options.cache_scope = cache_scope_;
  generation_ =
      std::make_shared<Generation>(*model_, core_.metrics_, memory_, responder, std::move(options));
  {
    const std::lock_guard lock(core_.mutex_);
    core_.generations_.insert(generation_.get());
    if (!core_.abortion_.ok()) return generation_->Abort(core_.abortion_);
  }
  generation_->Start(request);
}

void ClientCall::Delivered(const v1::GenerateStreamResponse& message) {
  for (const v1::Output& output : message.outputs()) {
    memory_->Remove(OutputBytes(output, generation_->options()));
  }
}

void ClientCall::Cancel() {
  if (generation_) generation_->Abort(absl::CancelledError("the call was cancelled"));
}

void ClientCall::Record(const absl::Status& outcome) {
  code_ = outcome.code();
  if (method_.kind == Method::Kind::kGenerate) {
    core_.metrics_.CountGeneration(code_, absl::Now() - arrival_);
  } else {
    core_.metrics_.CountOtherCall(method_.name, code_);
  }
}

}  // namespace loraplex
