#include "server/requests/adapter_operations.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "common/status_macros.h"
#include "spdlog/spdlog.h"
#include "utf8_validity.h"

namespace loraplex {
namespace {

constexpr int kMaxPageSize = 1000;

static_assert(static_cast<int>(ExpertLayout::kRankMajor) == v1::EXPERT_LORA_LAYOUT_RANK_MAJOR &&
              static_cast<int>(ExpertLayout::kGroupedByExpert) ==
                  v1::EXPERT_LORA_LAYOUT_GROUPED_BY_EXPERT);

static_assert(static_cast<int>(AdapterTask::kGenerate) + 1 == v1::TASK_GENERATE &&
              static_cast<int>(AdapterTask::kClassifySequence) + 1 == v1::TASK_CLASSIFY &&
              static_cast<int>(AdapterTask::kClassifyTokens) + 1 == v1::TASK_CLASSIFY_TOKENS &&
              static_cast<int>(AdapterTask::kEmbed) + 1 == v1::TASK_EMBED);

absl::StatusOr<AdapterSettings> SettingsOf(const v1::LoadAdapterRequest& request) {
  RETURN_IF_ERROR(WithContext(CheckClientPath(request.path()), "path"));
  if (!v1::ExpertLoraLayout_IsValid(request.expert_layout())) {
    return Invalid("expert_layout: ", static_cast<int>(request.expert_layout()), " is unknown");
  }
  AdapterSettings settings{request.path(), request.hub_id(),
                           static_cast<ExpertLayout>(request.expert_layout())};
  if (request.hub_id().empty()) {
    if (request.path().empty()) settings.path = request.adapter_id();
  } else if (!request.path().empty()) {
    return Invalid("hub_id: give path or hub_id, not both");
  }
  return settings;
}

absl::Status Answer(const GatedCall& call, const v1::LoadAdapterRequest& request,
                    v1::LoadAdapterResponse& response) {
  RETURN_IF_ERROR(WithContext(CheckAdapterId(request.adapter_id()), "adapter_id"));
  ASSIGN_OR_RETURN(const AdapterSettings settings, SettingsOf(request));
  ASSIGN_OR_RETURN(
      const AdapterStatus status,
      call.model().adapters.Load(request.adapter_id(), settings,
                                 {.replace = request.replace(), .pin = request.pin()}));
  spdlog::info("loaded {} with digest {}", DescribeAdapter(status.id), status.digest);
  Describe(status, *call.tenant(), *response.mutable_adapter());
  return absl::OkStatus();
}

absl::Status Answer(const GatedCall& call, const v1::UnloadAdapterRequest& request,
                    v1::UnloadAdapterResponse&) {
  RETURN_IF_ERROR(WithContext(CheckAdapterId(request.adapter_id()), "adapter_id"));
  RETURN_IF_ERROR(call.model().adapters.Unload(request.adapter_id()));
  spdlog::info("unloaded {}", DescribeAdapter(request.adapter_id()));
  return absl::OkStatus();
}

absl::Status Answer(const GatedCall& call, const v1::PinAdapterRequest& request,
                    v1::PinAdapterResponse& response) {
  RETURN_IF_ERROR(WithContext(CheckAdapterId(request.adapter_id()), "adapter_id"));
  ASSIGN_OR_RETURN(const AdapterStatus status,
                   call.model().adapters.Pin(request.adapter_id(), !request.unpin()));
  Describe(status, *call.tenant(), *response.mutable_adapter());
  return absl::OkStatus();
}

absl::Status Answer(const GatedCall& call, const v1::ListAdaptersRequest& request,
                    v1::ListAdaptersResponse& response) {
  if (request.page_size() < 0) return Invalid("page_size: must be 0 or more");
  const int size =
      request.page_size() > 0 ? std::min(request.page_size(), kMaxPageSize) : kMaxPageSize;
  std::string after;
  if (!absl::HexStringToBytes(request.page_token(), &after)) {
    return Invalid("page_token: is not from an earlier page");
  }
  const AdapterRegistry& registry = call.model().adapters;
  const Tenant& tenant = *call.tenant();
  std::vector<AdapterStatus> page;
  if (request.adapter_id().empty()) {
    page = registry.List(after, size + 1, [&](std::string_view id) { return tenant.MayUse(id); });
  } else if (!tenant.MayUse(request.adapter_id())) {
    return absl::OkStatus();
  } else if (std::optional<AdapterStatus> one = registry.Lookup(request.adapter_id())) {
    page.push_back(*std::move(one));
  }
  if (std::ssize(page) > size) {
    page.pop_back();
    response.set_next_page_token(absl::BytesToHexString(page.back().id));
  }
  for (const AdapterStatus& status : page) {
    // No request could name such a folder, and no client could parse the response.
    if (!utf8_range::IsStructurallyValid(status.id)) continue;
    Describe(status, tenant, *response.add_adapters());
  }
  return absl::OkStatus();
}

}  // namespace

void Describe(const AdapterStatus& status, const Tenant& tenant, v1::Adapter& adapter) {
  adapter.set_adapter_id(status.id);
  adapter.set_expert_layout(static_cast<v1::ExpertLoraLayout>(status.settings.expert_layout));
  adapter.set_digest(status.digest);
  adapter.set_rank(status.max_rank);
  if (!status.digest.empty()) {
    adapter.set_task(static_cast<v1::Task>(static_cast<int>(status.task) + 1));
  }
  adapter.set_bytes(status.bytes);
  adapter.set_tier(status.tier == AdapterTier::kDisk   ? v1::TIER_DISK
                   : status.tier == AdapterTier::kHost ? v1::TIER_HOST
                                                       : v1::TIER_DEVICE);
  adapter.set_pinned(status.pinned);
  adapter.set_other_base_model(status.other_base_model);
  adapter.set_uploaded(status.settings.upload != nullptr);
  // Its folder may bear another tenant's name, and other tenants may call it too.
  if (!tenant.sees_server) return;
  if (!adapter.uploaded()) adapter.set_path(status.settings.path.string());
  adapter.set_hub_id(status.settings.hub_id);
  adapter.set_open_calls(status.open_calls);
  adapter.set_total_calls(status.total_calls);
}

template <typename Request, typename Response>
void AdapterOperations::RunOn(FairPool& pool, const GatedCall& call, const Request& request,
                              Response& response, Done done) {
  if (const absl::Status refusal = call.Check(); !refusal.ok()) return done(refusal);
  absl::StatusOr<std::vector<QueueLimit::Place>> place = queue_.Take(call.tenant(), 1);
  if (!place.ok()) return done(place.status());
  pool.Post(call.tenant()->name, call.tenant()->weight,
            [&, done = std::move(done), place = *std::move(place)]() mutable {
              const absl::Status refusal = call.Check();
              done(refusal.ok() ? Answer(call, request, response) : refusal);
            });
}

void AdapterOperations::Run(const GatedCall& call, const v1::LoadAdapterRequest& request,
                            v1::LoadAdapterResponse& response, Done done) {
  RunOn(readers_, call, request, response, std::move(done));
}

void AdapterOperations::Run(const GatedCall& call, const v1::UnloadAdapterRequest& request,
                            v1::UnloadAdapterResponse& response, Done done) {
  RunOn(clerk_, call, request, response, std::move(done));
}

void AdapterOperations::Run(const GatedCall& call, const v1::PinAdapterRequest& request,
                            v1::PinAdapterResponse& response, Done done) {
  RunOn(request.unpin() ? clerk_ : readers_, call, request, response, std::move(done));
}

void AdapterOperations::Run(const GatedCall& call, const v1::ListAdaptersRequest& request,
                            v1::ListAdaptersResponse& response, Done done) {
  RunOn(clerk_, call, request, response, std::move(done));
}

}  // namespace loraplex
