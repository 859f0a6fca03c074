#include "server/requests/gated_call.h"

#include <algorithm>
#include <mutex>
#include <set>
#include <utility>

#include "absl/hash/hash.h"
#include "absl/random/random.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "common/sha256.h"
#include "server/requests/support/call_report.h"
#include "server/requests/support/memory_costs.h"

namespace loraplex {
namespace {

// A call keeps no more of any text that the client sent. W3C allows this much for `tracestate`.
constexpr size_t kMaxKeptBytes = 512;
// No tenant's name starts with a slash.
constexpr std::string_view kUnknownTenant = "/unknown";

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

Access::Right RightFor(Method::Kind kind) {
  if (kind == Method::Kind::kChangeAdapters) return Access::Right::kChange;
  return kind == Method::Kind::kUpload ? Access::Right::kUpload : Access::Right::kUse;
}

size_t LaneOf(const v1::GenerateRequest& request) {
  std::set<std::string_view> ids;
  for (const v1::Prompt& prompt : request.prompts()) {
    ids.insert(prompt.adapter_id());
    for (const v1::WeightedAdapter& part : prompt.adapters()) ids.insert(part.adapter_id());
  }
  return absl::HashOf(ids);
}

}  // namespace

GatedCall::GatedCall(CallGate& gate, Method method, const Caller& caller)
    : gate_(gate), method_(method), id_(RequestId(caller.request_id)), arrival_(absl::Now()) {
  Access::Verdict verdict = gate.access_.Admit(caller, RightFor(method.kind));
  tenant_ = std::move(verdict.tenant);
  refusal_ = std::move(verdict.refusal);
  if (tenant_) memory_ = std::make_shared<MemoryCharge>(gate.memory_, tenant_);
  speculate_ = !absl::EqualsIgnoreCase(caller.speculate, "off");
  if (gate_.tracer_) {
    trace_parent_.traceparent = caller.traceparent.substr(0, kMaxKeptBytes);
    if (caller.tracestate.size() <= kMaxKeptBytes) trace_parent_.tracestate = caller.tracestate;
  }
  const std::lock_guard lock(gate_.mutex_);
  gate_.refusals_ += !gate_.refusal_.ok();
  refusal_.Update(gate_.refusal_);
  if (refusal_.ok()) refusal_ = memory_->Add(kCallBytes);
  if (!refusal_.ok()) return;
  model_ = gate_.model_;
  ++gate_.open_calls_;
}

GatedCall::~GatedCall() {
  const CallReport report{.request_id = id_,
                          .method = method_.name,
                          .tenant = tenant_ ? tenant_->name : std::string_view(),
                          .code = code_,
                          .reason = reason_,
                          .period = {arrival_, absl::Now()},
                          .adapter = adapter_,
                          .uploaded_bytes = uploaded_bytes_,
                          .meter = runner_ ? &runner_->meter() : nullptr};
  // A caller without a valid key cannot crowd out the spans of others.
  const std::string trace_id =
      gate_.tracer_ && tenant_ ? TraceCall(report, trace_parent_, *gate_.tracer_) : "";
  const bool is_routine = method_.kind == Method::Kind::kRead && code_ == absl::StatusCode::kOk;
  LogCall(report, trace_id, is_routine);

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
    adapter_ = request.prompts(0).adapter_id().substr(0, kMaxKeptBytes);
  }
  options.cache_scope = gate_.share_prefix_cache_ ? "" : HexSha256(tenant_->name);
  options.tenant = tenant_;
  options.lane = LaneOf(request);
  options.speculate = speculate_;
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

void GatedCall::CountUpload(std::string_view id, int64_t bytes) {
  adapter_ = id;
  uploaded_bytes_ = bytes;
  gate_.metrics_.tenants().CountUpload(tenant_->name, bytes, absl::Now());
}

void GatedCall::Record(const absl::Status& outcome) {
  code_ = outcome.code();
  reason_ = RefusalReason(outcome);
  if (!reason_.empty()) {
    gate_.metrics_.tenants().CountRefusal(tenant_ ? tenant_->name : kUnknownTenant, reason_,
                                          absl::Now());
  }
  if (method_.kind == Method::Kind::kGenerate) {
    gate_.metrics_.CountGeneration(code_, absl::Now() - arrival_);
  } else {
    gate_.metrics_.CountOtherCall(method_.name, code_);
  }
}

}  // namespace loraplex
