#include "server/http/collector.h"

#include <chrono>
#include <utility>

namespace loraplex {
namespace {

// How long the generation of a client that has left may run on.
constexpr std::chrono::milliseconds kClientCheckInterval(250);

}  // namespace

Collector::Collector(GatedCall& call, const v1::GenerateRequest& request,
                     const GenerateOptions& options)
    : call_(call), streaming_(options.streaming), prompts_(request.prompts_size()) {
  call_.Generate(request, *this, options);
}

Collector::~Collector() {
  call_.Cancel();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return outcome_.has_value(); });
}

Collector::News Collector::Await(const std::function<bool()>& client_left) {
  std::unique_lock lock(mutex_);
  const auto has_news = [this] { return outcome_ || (streaming_ && !outbox_.empty()); };
  while (!changed_.wait_for(lock, kClientCheckInterval, has_news)) {
    if (client_left()) call_.Cancel();
  }
  News news;
  if (!outbox_.empty()) news.message = outbox_.Take();
  if (outbox_.empty()) news.outcome = outcome_;
  return news;
}

void Collector::Begin(int32_t index, std::span<const int32_t> prompt,
                      const std::shared_ptr<const Tokenizer>& tokenizer) {
  prompts_[index] = {{prompt.begin(), prompt.end()}, tokenizer};
}

void Collector::Send(std::vector<v1::Output> outputs) {
  {
    const std::lock_guard lock(mutex_);
    for (v1::Output& output : outputs) outbox_.Add(std::move(output));
  }
  if (streaming_) changed_.notify_one();
}

void Collector::SendReading(int32_t index, Reading&& reading) {
  readings_.resize(prompts_.size());
  readings_[index] = std::move(reading);
}

void Collector::End(const absl::Status& status) {
  call_.Record(status);
  // Under the lock, because the collector may be gone once it is released.
  const std::lock_guard lock(mutex_);
  outcome_ = status;
  changed_.notify_one();
}

}  // namespace loraplex
