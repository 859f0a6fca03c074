#ifndef LORAPLEX_ENGINE_TEST_RIG_H_
#define LORAPLEX_ENGINE_TEST_RIG_H_

#include <filesystem>
#include <future>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/status_macros.h"
#include "engine/adapters/adapter_registry.h"
#include "engine/fake_executor.h"
#include "engine/submission.h"

namespace loraplex {

// A Rig holds a fake model and a registry of its adapters, for the engine's tests.
struct Rig {
  using Pending = std::future<absl::StatusOr<AdapterLease>>;

  explicit Rig(const FakeExecutor::Options& options = {}, int64_t adapters_that_fit = 100)
      : executor(options),
        registry(executor, {directory}, adapters_that_fit * FakeExecutor::kAdapterBytes) {}

  Pending StartAcquire(std::vector<AdapterRegistry::Claim> claims) {
    std::promise<absl::StatusOr<AdapterLease>> promise;
    Pending result = promise.get_future();
    last_ticket = registry.Acquire(
        std::move(claims),
        [promise = std::move(promise)](absl::StatusOr<AdapterLease> lease) mutable {
          // A copy left in the promise would outlast the caller's.
          std::exchange(promise, {}).set_value(std::move(lease));
        });
    return result;
  }

  Pending StartAcquire(const std::string& id) { return StartAcquire({Claim(id)}); }

  AdapterRegistry::Claim Claim(const std::string& id) { return registry.ClaimId(id).value(); }

  absl::StatusOr<AdapterLease> Acquire(const std::string& id) {
    ASSIGN_OR_RETURN(AdapterRegistry::Claim claim, registry.ClaimId(id));
    return StartAcquire({std::move(claim)}).get();
  }

  AdapterRef Version(const std::string& id) { return Acquire(id).value()->front(); }

  SequenceRequest Request(const std::string& adapter, std::vector<int32_t> prompt,
                          int32_t max_tokens) {
    SequenceRequest request{.prompt = std::move(prompt), .max_tokens = max_tokens};
    if (!adapter.empty()) request.adapters = {{Version(adapter)}};
    request.adapters_from = ActivationStart(request.adapters, request.prompt);
    return request;
  }

  const std::filesystem::path directory =
      FakeExecutor::MakeAdapterDir({"a", "activated", "b", "c", "dora", "overflow", "slow"});
  FakeExecutor executor;
  AdapterRegistry registry;
  AdapterRegistry::Ticket last_ticket;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_TEST_RIG_H_
