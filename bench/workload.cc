#include "bench/workload.h"

#include <algorithm>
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
    : workload_(std::move(workload)), random_(workload_.seed), token_(0, vocab_size - 1) {}

std::vector<Request> RequestSource::WarmUp() {
  const int batch = std::min(workload_.concurrency, workload_.requests);
  return Draw(std::max(batch, workload_.num_adapters), std::min(workload_.prompt_tokens, 16),
              std::min(workload_.output_tokens, 4));
}

std::vector<Request> RequestSource::NextRepeat() {
  return Draw(workload_.requests, workload_.prompt_tokens, workload_.output_tokens);
}

std::vector<Request> RequestSource::Draw(int count, int prompt_tokens, int output_tokens) {
  std::vector<Request> requests(count);
  for (Request& request : requests) {
    request.prompt.resize(prompt_tokens);
    for (int32_t& id : request.prompt) id = token_(random_);
    if (workload_.num_adapters > 0) {
      request.adapter = AdapterName(workload_.adapter_prefix, drawn_++ % workload_.num_adapters);
    }
    request.output_tokens = output_tokens;
  }
  return requests;
}

}  // namespace loraplex
