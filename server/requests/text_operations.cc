#include "server/requests/text_operations.h"

#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "common/status_macros.h"
#include "server/requests/prompt_checks.h"
#include "server/requests/support/memory_costs.h"
#include "server/requests/support/tenant_adapters.h"

namespace loraplex {
namespace {

std::string_view AdapterField(const v1::TokenizeRequest& request) {
  if (!request.has_prompt()) return "adapter_id";
  return request.prompt().adapters().empty() ? "prompt.adapter_id" : "prompt.adapters";
}

std::string_view AdapterField(const v1::DetokenizeRequest&) { return "adapter_id"; }

absl::Status AddSpellings(const GatedCall& call, const Tokenizer& tokenizer,
                          v1::TokenizeResponse& response) {
  constexpr int64_t kStringBytes = 64;
  RETURN_IF_ERROR(call.memory().Add(kStringBytes * response.token_ids_size()));
  for (const std::string_view token : tokenizer.Spell(response.token_ids())) {
    response.add_tokens(token);
  }
  return absl::OkStatus();
}

absl::Status Answer(const GatedCall& call, const AdapterMix& mix,
                    const v1::TokenizeRequest& request, v1::TokenizeResponse& response) {
  ASSIGN_OR_RETURN(const std::shared_ptr<const Tokenizer> tokenizer,
                   TokenizerOf(mix, call.model()));
  const absl::StatusOr<std::vector<int32_t>> ids =
      request.has_prompt() ? TokensOfAnyLength(request.prompt(), mix, call.model())
                           : tokenizer->Encode(request.text(), !request.omit_special_tokens());
  if (!ids.ok()) {
    return Invalid(request.has_prompt() ? "prompt." : "text: ", ids.status().message());
  }
  response.mutable_token_ids()->Assign(ids->begin(), ids->end());
  return request.return_tokens() ? AddSpellings(call, *tokenizer, response) : absl::OkStatus();
}

absl::Status Answer(const GatedCall& call, const AdapterMix& mix,
                    const v1::DetokenizeRequest& request, v1::DetokenizeResponse& response) {
  const ServedModel& model = call.model();
  ASSIGN_OR_RETURN(const std::shared_ptr<const Tokenizer> tokenizer, TokenizerOf(mix, model));
  RETURN_IF_ERROR(
      CheckTokenIds("token_ids", request.token_ids(), VocabSize(mix, model.executor->info())));
  response.set_text(tokenizer->Decode(request.token_ids(), request.skip_special_tokens()));
  return absl::OkStatus();
}

// `lease` holds the request's adapters, or is null for the base model.
template <typename Request, typename Response>
absl::Status AnswerWith(const GatedCall& call, absl::StatusOr<AdapterLease> lease,
                        const Request& request, Response& response) {
  RETURN_IF_ERROR(WithContext(lease.status(), AdapterField(request)));
  const AdapterLease held = *std::move(lease);
  AdapterMix mix;
  for (size_t i = 0; held && i < held->size(); ++i) mix.push_back({(*held)[i]});
  return call.memory().While(kTokenizingBytesPerByte * request.ByteSizeLong(),
                             [&] { return Answer(call, mix, request, response); });
}

template <typename Request>
absl::StatusOr<std::vector<AdapterRegistry::Claim>> CheckAndClaim(const Request& request,
                                                                  const Tenant& tenant,
                                                                  ServedModel& model) {
  ASSIGN_OR_RETURN(const std::vector<NamedAdapter> named, CheckRequest(request, model));
  std::vector<AdapterRegistry::Claim> claims;
  for (const NamedAdapter& adapter : named) {
    absl::StatusOr<AdapterRegistry::Claim> claim = ClaimFor(tenant, model.adapters, adapter.id);
    RETURN_IF_ERROR(WithContext(claim.status(), AdapterField(request)));
    claims.push_back(*std::move(claim));
  }
  return claims;
}

template <typename Request, typename Response>
void Run(const GatedCall& call, const Request& request, Response& response,
         TextCallbacks callbacks) {
  ServedModel& model = call.model();
  const std::shared_ptr<const Tenant>& tenant = call.tenant();
  absl::StatusOr<std::vector<QueueLimit::Place>> place =
      model.queue.Take(tenant, 1, tenant->max_queued_prompts);
  if (!place.ok()) return callbacks.done(place.status());
  absl::StatusOr<std::vector<AdapterRegistry::Claim>> claims =
      CheckAndClaim(request, *tenant, model);
  if (!claims.ok()) {
    place->clear();
    return callbacks.done(claims.status());
  }
  // The place and the lease go back before `done`, after which the model may be gone.
  auto answer = [&call, &request, &response, place = *std::move(place),
                 callbacks = std::move(callbacks)](absl::StatusOr<AdapterLease> lease) mutable {
    const absl::Status status = callbacks.client_left()
                                    ? absl::CancelledError("the client has left")
                                    : AnswerWith(call, std::move(lease), request, response);
    lease = AdapterLease();
    place.clear();
    callbacks.done(status);
  };
  auto post = [&workers = model.InputWorkers(request.ByteSizeLong()), tenant,
               answer = std::move(answer)](absl::StatusOr<AdapterLease> lease) mutable {
    workers.Post(tenant->name, tenant->weight,
                 [answer = std::move(answer), lease = std::move(lease)]() mutable {
                   answer(std::move(lease));
                 });
  };
  if (claims->empty()) return post(AdapterLease());
  AcquireFor(*tenant, model.adapters, *std::move(claims), std::move(post));
}

}  // namespace

void RunTextOperation(const GatedCall& call, const v1::TokenizeRequest& request,
                      v1::TokenizeResponse& response, TextCallbacks callbacks) {
  Run(call, request, response, std::move(callbacks));
}

void RunTextOperation(const GatedCall& call, const v1::DetokenizeRequest& request,
                      v1::DetokenizeResponse& response, TextCallbacks callbacks) {
  Run(call, request, response, std::move(callbacks));
}

}  // namespace loraplex
