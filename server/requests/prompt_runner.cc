#include "server/requests/prompt_runner.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/status_macros.h"
#include "server/ops/token_bucket.h"
#include "server/requests/support/memory_costs.h"
#include "server/requests/support/readings.h"

namespace loraplex {
namespace {

void AddTop(const HeadResult& result, google::protobuf::RepeatedPtrField<v1::TopLogprobs>& tops) {
  v1::TopLogprobs& top = *tops.Add();
  for (const auto& [token, logprob] : result.top) {
    top.add_token_ids(token);
    top.add_logprobs(logprob);
  }
}

std::vector<std::string_view> IdsOf(const AdapterLease& lease) {
  std::vector<std::string_view> ids;
  if (!lease) return ids;
  ids.reserve(lease->size());
  for (const AdapterRef& version : *lease) ids.emplace_back(version->id);
  return ids;
}

}  // namespace

PromptRunner::PromptRunner(ServedModel& model, Metrics& metrics,
                           std::shared_ptr<MemoryCharge> memory, Responder& responder,
                           GenerateOptions options)
    : model_(model),
      metrics_(metrics),
      memory_(std::move(memory)),
      responder_(responder),
      arrival_(absl::Now()),
      options_(std::move(options)),
      eager_(options_.streaming),
      strand_(model.output_workers),
      meter_(metrics.tenants(), options_.tenant->name) {}

// A call that has run to its end pays only for the tokens that it got, and not for those that the
// engine made past a stop string.
PromptRunner::~PromptRunner() {
  TokenBucket* const bucket = options_.tenant->tokens.get();
  if (bucket == nullptr || !succeeded_ || !options_.wants_tokens()) return;
  bucket->Spend(meter_.total().output_tokens - spent_tokens_);
}

void PromptRunner::Start(const v1::GenerateRequest& request) {
  if (absl::Status count = CheckPromptCount("prompts", request.prompts_size()); !count.ok()) {
    return Abort(std::move(count));
  }
  auto places = model_.queue.Take(options_.tenant, request.prompts_size(),
                                  options_.tenant->max_queued_prompts, options_.lane);
  if (!places.ok()) return Abort(places.status());
  for (const v1::Prompt& prompt : request.prompts()) {
    // A stop string or a call may end an answer without the engine's knowing.
    eager_ = eager_ || !prompt.sampling().stop().empty() || !prompt.chat().tools().empty();
  }
  // Finish() lets go of the preparer, and so breaks the cycle.
  auto preparer = std::make_shared<PromptPreparer>(
      model_, request, options_, memory_,
      [this, self = shared_from_this()](absl::StatusOr<std::vector<ReadyPrompt>> ready) {
        if (!ready.ok()) return Abort(ready.status());
        Post([this, prompts = *std::move(ready)]() mutable { Submit(std::move(prompts)); });
      });
  Post([this, preparer = std::move(preparer), places = *std::move(places)]() mutable {
    places_ = std::move(places);
    open_prompts_ = places_.size();
    prompts_.resize(open_prompts_);
    prompt_ended_ = std::vector<std::atomic<bool>>(open_prompts_);
    preparer_ = std::move(preparer);
    preparer_->Start();
  });
}

void PromptRunner::Abort(absl::Status status) {
  ended_ = true;
  Post([this, status = std::move(status)] { Finish(status); });
}

bool PromptRunner::Wants(int32_t index) const { return !ended_ && !prompt_ended_[index]; }

void PromptRunner::OnPrefill(int32_t index, int32_t begin, int32_t end) {
  Post([this, index, begin, end, now = absl::Now()] { meter_.OnPrefill(index, begin, end, now); },
       /*urgent=*/false);
}

void PromptRunner::OnTokens(std::vector<TokenEvent> events) {
  // The bucket is charged here, because the strand drops the tasks of a call that has ended.
  TokenBucket* const bucket = options_.tenant->tokens.get();
  if (bucket != nullptr && options_.task == CallTask::kGenerate) {
    const int64_t tokens = std::ranges::count(events, false, &TokenEvent::in_prompt);
    bucket->Spend(tokens);
    spent_tokens_ += tokens;
  }
  const auto ends = [](const TokenEvent& event) { return event.ending != Ending::kNone; };
  const bool urgent = eager_ || std::ranges::any_of(events, ends);
  Post([this, events = std::move(events), made = absl::Now()] { Emit(events, made); }, urgent);
}

void PromptRunner::OnRecalled(std::vector<int32_t> indices) {
  Post([this, indices = std::move(indices)]() mutable {
    for (const int32_t index : indices) {
      reserved_bytes_ -= prompts_[index].ready.reserved_bytes;
      prompts_[index] = {};
    }
    preparer_->Retry(std::move(indices));
  });
}

void PromptRunner::Submit(std::vector<ReadyPrompt> prompts) {
  Submission submission{.deadline = options_.deadline,
                        .sink = shared_from_this(),
                        .arrival = arrival_,
                        .tenant = {options_.tenant->name, options_.tenant->weight}};
  for (ReadyPrompt& ready : prompts) {
    Prompt& prompt = prompts_[ready.sequence.index];
    if (ready.tokenizer) {
      prompt.decoder.emplace(*ready.tokenizer, std::move(ready.stop_strings), ready.starts_text,
                             ready.kept_text);
      prompt.decoder->IgnoreStopsFor(ready.min_tokens);
    }
    if (AnswerReading& reading = ready.reading; reading.parser) {
      prompt.reader.emplace(*std::move(reading.parser), reading.reads_stop_token);
    }
    meter_.OnSubmit(ready.sequence.index, IdsOf(ready.lease), ready.lease_wait);
    reserved_bytes_ += ready.reserved_bytes;
    prompt.prompt_tokens = static_cast<int32_t>(ready.sequence.prompt.size());
    prompt.logprobs = ready.sequence.logprobs;
    responder_.Begin(ready.sequence.index, ready.sequence.prompt, ready.tokenizer);
    submission.sequences.push_back(std::move(ready.sequence));
    prompt.ready = std::move(ready);
  }
  if (const absl::Status status = model_.engine.Submit(std::move(submission)); !status.ok()) {
    Finish(status);
  }
}

void PromptRunner::Emit(const std::vector<TokenEvent>& events, absl::Time made) {
  std::vector<v1::Output> outputs;
  for (const TokenEvent& event : events) {
    // A draft may go on past a stop string, and the engine runs on for a step or two before it
    // hears of one.
    if (prompt_ended_[event.index]) continue;
    if (event.ending == Ending::kNotFinite) return Finish(NotFinite(event.index));
    if (options_.task != CallTask::kGenerate) {
      SendReading(event, made);
      continue;
    }
    if (outputs.empty() || outputs.back().index() != event.index) {
      v1::Output& output = outputs.emplace_back();
      output.set_index(event.index);
      output.set_adapter_digest(prompts_[event.index].ready.digest);
    }
    if (event.in_prompt) {
      outputs.back().add_prompt_logprobs(event.result.logprob);
      if (!event.result.top.empty())
        AddTop(event.result, *outputs.back().mutable_prompt_top_logprobs());
    } else {
      Measure(event, made);
      Record(event, outputs.back());
    }
  }
  if (const absl::Status room = Charge(outputs); !room.ok()) return Finish(room);
  if (!outputs.empty()) responder_.Send(std::move(outputs));
  if (open_prompts_ == 0) Finish(absl::OkStatus());
}

void PromptRunner::Measure(const TokenEvent& event, absl::Time made) {
  Prompt& prompt = prompts_[event.index];
  if (prompt.completion_tokens == 0) {
    CountPrompt(event);
    metrics_.CountFirstToken(made - arrival_);
  } else {
    metrics_.CountLaterToken(made - prompt.last_token);
  }
  prompt.last_token = made;
  meter_.OnToken(event.index, /*for_client=*/options_.wants_tokens(), made);
  meter_.OnDrafts(event.index, event.drafted_tokens, event.accepted_tokens, made);
  for (const std::shared_ptr<AdapterUse>& use : prompt.uses) ++use->output_tokens;
}

void PromptRunner::CountPrompt(const TokenEvent& event) {
  Prompt& prompt = prompts_[event.index];
  metrics_.CountPrompt(prompt.prompt_tokens, event.cached_tokens);
  for (const std::string_view id : IdsOf(prompt.ready.lease)) {
    prompt.uses.push_back(metrics_.CountAdapterRequest(std::string(id)));
  }
}

void PromptRunner::SendReading(const TokenEvent& event, absl::Time made) {
  const Prompt& prompt = prompts_[event.index];
  const ReadingPlan& plan = prompt.ready.reading_plan;
  CountPrompt(event);
  meter_.OnToken(event.index, /*for_client=*/false, made);
  const auto send = [&](auto answer) {
    answer.set_adapter_digest(prompt.ready.digest);
    answer.mutable_usage()->set_prompt_tokens(prompt.prompt_tokens);
    answer.mutable_usage()->set_cached_tokens(event.cached_tokens);
    Release(event.index);
    responder_.SendReading(event.index, std::move(answer));
  };
  if (!plan.classifier) return send(EmbeddingOf(plan, event.values));
  send(ClassificationOf(plan, event.values, prompt.ready.tokenizer.get()));
}

void PromptRunner::Release(int32_t index) {
  prompts_[index] = {};
  places_[index] = nullptr;
  prompt_ended_[index] = true;
  --open_prompts_;
}

void PromptRunner::Record(const TokenEvent& event, v1::Output& output) {
  Prompt& prompt = prompts_[event.index];
  const HeadResult& result = event.result;
  ++prompt.completion_tokens;
  output.add_token_ids(result.token);
  if (prompt.logprobs) output.add_logprobs(result.logprob);
  if (!result.top.empty()) AddTop(result, *output.mutable_top_logprobs());

  const bool text_stops = prompt.decoder && Decode(event, *prompt.decoder, output);
  const bool stopped = text_stops || event.ending == Ending::kStopToken;
  if (!stopped && event.ending == Ending::kNone) return;

  output.set_finish_reason(stopped ? v1::FINISH_REASON_STOP : v1::FINISH_REASON_LENGTH);
  output.mutable_usage()->set_prompt_tokens(prompt.prompt_tokens);
  output.mutable_usage()->set_completion_tokens(prompt.completion_tokens);
  output.mutable_usage()->set_cached_tokens(event.cached_tokens);
  if (prompt.reader) {
    if (stopped && prompt.reader->parser().has_calls()) {
      output.set_finish_reason(v1::FINISH_REASON_TOOL_CALLS);
    }
    output.mutable_usage()->set_reasoning_tokens(prompt.reader->reasoning_tokens());
  }
  Release(event.index);
}

bool PromptRunner::Decode(const TokenEvent& event, OutputDecoder& decoder, v1::Output& output) {
  Prompt& prompt = prompts_[event.index];
  const int32_t token = event.result.token;
  const bool is_stop_token = event.ending == Ending::kStopToken;
  if (prompt.reader) prompt.reader->BeforeToken(token, is_stop_token, decoder);
  std::string text;
  if (!is_stop_token) {
    text = decoder.Push(token);
  } else if (!prompt.ready.has_grammar) {
    text = decoder.PushStopToken(token);
  }
  if (event.ending != Ending::kNone) text += decoder.Finish();
  if (decoder.stopped()) output.set_stop_string(decoder.stop_string());
  if (!prompt.reader) {
    output.mutable_text()->append(text);
    return decoder.stopped();
  }

  AnswerReader& reader = *prompt.reader;
  const int64_t bytes_before = reader.bytes();
  reader.Read(text, output);
  reserved_bytes_ -= reader.bytes() - bytes_before;
  const bool stops = decoder.stopped() || reader.parser().is_complete();
  if (stops || event.ending != Ending::kNone) reader.Finish(/*was_cut=*/!is_stop_token, output);
  return stops;
}

absl::Status PromptRunner::Charge(const std::vector<v1::Output>& outputs) {
  for (const v1::Output& output : outputs) reserved_bytes_ -= OutputBytes(output, options_);
  if (reserved_bytes_ >= 0) return absl::OkStatus();
  return memory_->Add(-std::exchange(reserved_bytes_, 0), MemoryCharge::Kind::kGrowth);
}

absl::Status PromptRunner::NotFinite(size_t index) const {
  const std::string_view symptom = options_.task == CallTask::kEmbed
                                       ? " gave an embedding that is not finite"
                                       : " gave logits that are not finite";
  const std::string& adapters = prompts_[index].ready.description;
  if (adapters.empty()) {
    return absl::InternalError(absl::StrCat("prompts[", index, "]: the base model", symptom));
  }
  return Invalid(adapters, symptom);
}

void PromptRunner::Finish(const absl::Status& status) {
  ended_ = true;
  succeeded_ = status.ok();
  strand_.Close();
  if (preparer_) std::exchange(preparer_, nullptr)->Stop();
  prompts_.clear();
  places_.clear();
  responder_.End(status);
}

}  // namespace loraplex
