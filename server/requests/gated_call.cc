#include "server/requests/gated_call.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/random/random.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "common/printable.h"
#include "server/ops/log.h"
#include "server/requests/support/memory_costs.h"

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

GatedCall::GatedCall(CallGate& gate, Method method, const Caller& caller)
    : gate_(gate),
      method_(method),
      id_(RequestId(caller.request_id)),
      arrival_(absl::Now()),
      cache_scope_(gate.share_prefix_cache_ ? "" : gate.access_.IdentityOf(caller)),
      memory_(std::make_shared<MemoryCharge>(gate.memory_)),
      refusal_(method.kind == Method::Kind::kChangeAdapters ? gate.access_.CheckChange(caller)
                                                            : gate.access_.CheckUse(caller)) {
  const std::lock_guard lock(gate_.mutex_);
  gate_.refusals_ += !gate_.refusal_.ok();
  refusal_.Update(gate_.refusal_);
  if (refusal_.ok()) refusal_ = memory_->Add(kCallBytes);
  if (!refusal_.ok()) return;
  model_ = gate_.model_;
  ++gate_.open_calls_;
}

GatedCall::~GatedCall() {
  // No error's message is logged, since it may quote the prompt.
  const std::string code = absl::StatusCodeToString(code_);
  std::vector<LogField> fields = {
      {"request_id", id_},
      {"method", method_.name},
      {"code", code},
      {"seconds", std::round(absl::ToDoubleMilliseconds(absl::Now() - arrival_)) / 1000}};
  if (runner_) {
    const TokenCounts& counts = runner_->counts();
    fields.insert(fields.end(), {{"prompt_tokens", counts.prompt},
                                 {"cached_tokens", counts.cached},
                                 {"output_tokens", counts.output}});
    if (!adapter_.empty()) fields.push_back({"adapter", adapter_});
  }
  const bool is_routine = method_.kind == Method::Kind::kRead && code_ == absl::StatusCode::kOk;
  LogWithFields(is_routine ? LogLevel::kDebug : LogLevel::kInfo, "request", fields);

  if (model_ == nullptr) return;
  const std::lock_guard lock(gate_.mutex_);
  gate_.runners_.erase(runner_.get());
  if (--gate_.open_calls_ == 0) gate_.idle_.notify_all();
}

absl::Status GatedCall::Check() const {
  const std::lock_guard lock(gate_.mutex_);
  return refusal_.ok() ? gate_.abortion_ : refusal_;
}

void GatedCall::Generate(const v1::GenerateRequest& request, Responder& responder,
                         GenerateOptions options) {
  if (!refusal_.ok()) return responder.End(refusal_);
  if (!request.prompts().empty()) {
    adapter_ = absl::StrReplaceAll(Printable(request.prompts(0).adapter_id()), {{" ", "\\x20"}});
  }
  options.cache_scope = cache_scope_;
  runner_ = std::make_shared<PromptRunner>(*model_, gate_.metrics_, memory_, responder,
                                           std::move(options));
  {
    const std::lock_guard lock(gate_.mutex_);
    gate_.runners_.insert(runner_.get());
    if (!gate_.abortion_.ok()) return runner_->Abort(gate_.abortion_);
  }
  runner_->Start(request);
}

void GatedCall::Delivered(const v1::GenerateStreamResponse& message) {
  for (const v1::Output& output : message.outputs()) {
    memory_->Remove(OutputBytes(output, runner_->options()));
  }
}

void GatedCall::Cancel() {
  if (runner_) runner_->Abort(absl::CancelledError("the call was cancelled"));
}

void GatedCall::Record(const absl::Status& outcome) {
  code_ = outcome.code();
  if (method_.kind == Method::Kind::kGenerate) {
    gate_.metrics_.CountGeneration(code_, absl::Now() - arrival_);
  } else {
    gate_.metrics_.CountOtherCall(method_.name, code_);
  }
}

}  // namespace loraplex
