#include "bench/workload.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

// Each token of a run is held in memory, as an id or as a time.
constexpr double kMaxRunTokens = 1e8;

absl::Status CheckCount(std::string_view flag, int value, int least) {
  if (value >= least && value <= kMaxWorkloadCount) return absl::OkStatus();
  return Invalid("--", flag, " must be from ", least, " to ", kMaxWorkloadCount, ", not ", value);
}

}  // namespace

absl::StatusOr<Workload> StandardWorkload(std::string_view name) {
  const auto wave = [name](int requests, int prompt_tokens, int output_tokens) {
    return Workload{.name = std::string(name),
                    .concurrency = requests,
                    .requests = requests,
                    .prompt_tokens = prompt_tokens,
                    .output_tokens = output_tokens};
  };
  if (name == "cpu-1") return wave(1, 128, 64);
  if (name == "cpu-16") return wave(16, 128, 64);
  if (name == "gpu-1") return wave(1, 512, 256);
  if (name == "gpu-64" || name == "gpu-moe") return wave(64, 512, 256);
  return Invalid("--workload must be cpu-1, cpu-16, gpu-1, gpu-64 or gpu-moe");
}

absl::Status CheckWorkload(const Workload& workload) {
  RETURN_IF_ERROR(CheckCount("concurrency", workload.concurrency, 1));
  RETURN_IF_ERROR(CheckCount("requests", workload.requests, 1));
  RETURN_IF_ERROR(CheckCount("prompt_tokens", workload.prompt_tokens, 1));
  RETURN_IF_ERROR(CheckCount("output_tokens", workload.output_tokens, 1));
  RETURN_IF_ERROR(CheckCount("repeats", workload.repeats, 1));
  RETURN_IF_ERROR(CheckCount("num_adapters", workload.num_adapters, 0));
  if (workload.shared_prefix_tokens < 0 || workload.shared_prefix_tokens > workload.prompt_tokens) {
    return Invalid("--shared_prefix_tokens must be from 0 to the prompt's ",
                   workload.prompt_tokens);
  }
  if (workload.zipf &&
      !(*workload.zipf >= 0 && *workload.zipf <= 100 && workload.num_adapters > 0)) {
    return Invalid("--zipf must be from 0 to 100, and needs --num_adapters");
  }
  const double request_tokens = workload.prompt_tokens + workload.output_tokens;
  if (request_tokens * workload.requests * workload.repeats > kMaxRunTokens) {
    return Invalid("a run may have 100 million tokens at most; lower --requests or --repeats");
  }
  return absl::OkStatus();
}

std::string AdapterName(std::string_view prefix, int64_t index) {
  return absl::StrCat(prefix, index);
}

RequestSource::RequestSource(Workload workload, int32_t vocab_size)
    : workload_(std::move(workload)), random_(workload_.seed), token_(0, vocab_size - 1) {
  for (int i = 0; i < workload_.shared_prefix_tokens; ++i)
    shared_prefix_.push_back(token_(random_));
  if (!workload_.zipf) return;
  std::vector<double> weights(workload_.num_adapters);
  for (size_t i = 0; i < weights.size(); ++i) weights[i] = std::pow(i + 1, -*workload_.zipf);
  popularity_ = std::discrete_distribution<int>(weights.begin(), weights.end());
}

std::vector<Request> RequestSource::WarmUp() {
  const int batch = std::min(workload_.concurrency, workload_.requests);
  const int adapters = std::min(workload_.num_adapters, workload_.zipf ? 16 * batch : INT32_MAX);
  return Draw(std::max(batch, adapters),
              std::min(workload_.prompt_tokens, workload_.shared_prefix_tokens + 16),
              std::min(workload_.output_tokens, 4));
}

std::vector<Request> RequestSource::NextRepeat() {
  return Draw(workload_.requests, workload_.prompt_tokens, workload_.output_tokens);
}

std::vector<Request> RequestSource::Draw(int count, int prompt_tokens, int output_tokens) {
  std::vector<Request> requests(count);
  for (Request& request : requests) {
    request.prompt = shared_prefix_;
    while (std::ssize(request.prompt) < prompt_tokens) request.prompt.push_back(token_(random_));
    if (workload_.num_adapters > 0) {
      const int64_t index =
          workload_.zipf ? popularity_(random_) : drawn_++ % workload_.num_adapters;
      request.adapter = AdapterName(workload_.adapter_prefix, index);
    }
    request.output_tokens = output_tokens;
  }
  return requests;
}

}  // namespace loraplex
