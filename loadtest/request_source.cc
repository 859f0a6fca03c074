#include "loadtest/request_source.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"

namespace loraplex {
namespace {

// The smallest vocabulary in common use.
constexpr int kDefaultVocabSize = 32'000;
constexpr int kOpenLoopWarmUpBatch = 16;
// When adapters are drawn at random, the warm-up has this many batches at most.
constexpr int kMaxWarmUpBatches = 16;

// So common that a tokenizer for English has one token for each.
constexpr std::string_view kWords[] = {
    "time",  "year", "day",   "way",   "man",   "world", "life",  "hand",  "part",  "child",
    "place", "work", "week",  "case",  "point", "home",  "water", "room",  "area",  "money",
    "story", "fact", "month", "book",  "word",  "side",  "kind",  "head",  "house", "power",
    "hour",  "game", "line",  "end",   "law",   "car",   "city",  "name",  "team",  "idea",
    "body",  "back", "face",  "level", "door",  "art",   "war",   "party", "air",   "food",
    "good",  "new",  "first", "last",  "long",  "great", "small", "large", "old",   "young",
    "make",  "know", "take",  "see",   "come",  "think", "look",  "want",  "give",  "find",
};

enum Stream : uint32_t { kTokens, kLengths, kPrefixChoice, kAdapters, kArrivals, kFirstPrefix };

std::mt19937_64 NewStream(uint64_t seed, uint32_t stream) {
  std::seed_seq sequence{static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32), stream};
  return std::mt19937_64(sequence);
}

bool HasPrompt(const Request& request) {
  return !request.token_ids.empty() || !request.text.empty() || !request.messages.empty();
}

}  // namespace

RequestSource::RequestSource(Workload workload, ServerFacts server)
    : workload_(std::move(workload)),
      server_(std::move(server)),
      token_random_(NewStream(workload_.seed, kTokens)),
      length_random_(NewStream(workload_.seed, kLengths)),
      prefix_random_(NewStream(workload_.seed, kPrefixChoice)),
      adapter_random_(NewStream(workload_.seed, kAdapters)),
      arrival_random_(NewStream(workload_.seed, kArrivals)) {
  const int vocab_size = workload_.vocab_size.value_or(server_.vocab_size > 0 ? server_.vocab_size
                                                                              : kDefaultVocabSize);
  const int choices = workload_.prompt_form == PromptForm::kIds ? vocab_size : std::ssize(kWords);
  token_ = std::uniform_int_distribution<int32_t>(0, choices - 1);
  if (workload_.zipf) {
    std::vector<double> weights(workload_.num_adapters);
    for (size_t i = 0; i < weights.size(); ++i) weights[i] = std::pow(i + 1, -*workload_.zipf);
    popularity_ = std::discrete_distribution<int>(weights.begin(), weights.end());
  }

  warm_up_concurrency_ =
      std::min(workload_.concurrency.value_or(kOpenLoopWarmUpBatch), RequestsPerRepeat(workload_));
  const int most = kMaxWarmUpBatches * warm_up_concurrency_;
  if (workload_.trace && workload_.num_adapters == 0) {
    std::set<std::string_view> seen;
    for (const TraceEntry& entry : workload_.trace->entries) {
      if (std::ssize(seen) == most) break;
      if (seen.insert(entry.request.adapter).second) {
        first_of_each_adapter_.push_back(&entry);
      }
    }
  }
  const int adapters = std::min(workload_.num_adapters, workload_.zipf ? most : kMaxWorkloadCount);
  warm_up_requests_ =
      std::max({warm_up_concurrency_, adapters, static_cast<int>(first_of_each_adapter_.size()),
                std::min(workload_.num_prefixes, most)});
}

Request RequestSource::WarmUp(int index) {
  Request request{.output_tokens = std::min(workload_.output_tokens.stated_longest(), 4)};
  if (!first_of_each_adapter_.empty()) {
    const Request& first = first_of_each_adapter_[index % first_of_each_adapter_.size()]->request;
    request.adapter = first.adapter == server_.model ? "" : first.adapter;
    request.extra_body = first.extra_body;
  } else if (workload_.zipf && workload_.num_adapters <= warm_up_requests_) {
    request.adapter = AdapterId(workload_, index % workload_.num_adapters);
  } else {
    request.adapter = DrawAdapter();
  }
  DrawPrompt(
      std::min(workload_.prompt_tokens.stated_longest(), workload_.shared_prefix_tokens + 16),
      index % workload_.num_prefixes, request);
  return request;
}

Request RequestSource::Next(int index) {
  const TraceEntry open;
  const TraceEntry& entry =
      workload_.trace ? workload_.trace->entries[index % workload_.trace->entries.size()] : open;
  Request request = entry.request;
  if (request.adapter == server_.model) request.adapter.clear();
  if (workload_.num_adapters > 0) request.adapter = DrawAdapter();

  const int context = server_.max_context_tokens > 0 ? server_.max_context_tokens : INT32_MAX;
  int prompt_tokens = std::max<int>(entry.prompt_tokens, request.token_ids.size());
  if (prompt_tokens == 0 && !HasPrompt(request)) {
    const int room = context - workload_.output_tokens.stated_longest();
    prompt_tokens = std::max({std::min(workload_.prompt_tokens.Draw(length_random_), room),
                              workload_.shared_prefix_tokens, 1});
  }
  if (request.output_tokens == 0) {
    request.output_tokens = std::max(
        std::min(workload_.output_tokens.Draw(length_random_), context - prompt_tokens), 1);
  }
  if (!HasPrompt(request)) {
    std::uniform_int_distribution<int> prefix(0, workload_.num_prefixes - 1);
    DrawPrompt(prompt_tokens, prefix(prefix_random_), request);
  }
  return request;
}

std::vector<double> RequestSource::Arrivals(const Workload& pace) {
  std::vector<double> times(RequestsPerRepeat(pace));
  if (pace.trace_speed) {
    for (size_t i = 0; i < times.size(); ++i) {
      times[i] = pace.trace->entries[i].time / *pace.trace_speed;
    }
    return times;
  }
  // A gamma distribution of shape k deviates by 1 / sqrt(k) of its mean.
  const bool even = pace.burstiness < 1e-3;
  std::gamma_distribution<double> gap(even ? 1 : std::pow(pace.burstiness, -2));
  double end = 0;
  for (double& time : times) {
    time = end;
    end += even ? 1 : gap(arrival_random_);
  }
  for (double& time : times) time = end > 0 ? time / end * times.size() / *pace.rate : 0;
  return times;
}

void RequestSource::DrawPrompt(int tokens, int prefix, Request& request) {
  std::vector<int32_t> ids(tokens);
  const int shared = std::min(tokens, workload_.shared_prefix_tokens);
  if (shared > 0) {
    std::mt19937_64 prefix_tokens = NewStream(workload_.seed, kFirstPrefix + prefix);
    for (int i = 0; i < shared; ++i) ids[i] = token_(prefix_tokens);
  }
  for (int i = shared; i < tokens; ++i) ids[i] = token_(token_random_);
  if (workload_.prompt_form == PromptForm::kIds) {
    request.token_ids = std::move(ids);
    return;
  }
  std::string text;
  for (const int32_t id : ids) absl::StrAppend(&text, text.empty() ? "" : " ", kWords[id]);
  if (workload_.prompt_form == PromptForm::kText) {
    request.text = std::move(text);
  } else {
    request.messages = absl::StrCat(R"([{"role":"user","content":")", text, R"("}])");
  }
}

std::string RequestSource::DrawAdapter() {
  if (workload_.num_adapters == 0) return "";
  return AdapterId(workload_, workload_.zipf ? popularity_(adapter_random_)
                                             : adapters_drawn_++ % workload_.num_adapters);
}

}  // namespace loraplex
