// Times the step thread of the real engine while every sequence follows a schema, under the masks
// of a real tokenizer. The executor computes nothing: it sleeps for a step, waits for the masks,
// and "samples" the tokens of one long JSON text.

#include <cstdio>
#include <ctime>
#include <thread>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/synchronization/blocking_counter.h"
#include "common/status_macros.h"
#include "common/worker_pool.h"
#include "engine/engine.h"
#include "server/text/grammar/grammar.h"
#include "server/text/grammar/vocabulary.h"
#include "server/text/tokenizer.h"

ABSL_FLAG(std::string, model, "", "A folder with a tokenizer.json.");
ABSL_FLAG(int32_t, sequences, 256, "The sequences in a step.");
ABSL_FLAG(int32_t, steps, 300, "The tokens of each answer.");
ABSL_FLAG(absl::Duration, step_time, absl::Milliseconds(20), "How long a step's layers take.");

namespace loraplex {
namespace {

constexpr int32_t kPromptTokens = 512;
constexpr char kSchema[] = R"({"type": "array", "items": {"type": "object", "properties": {
    "name": {"type": "string"}, "age": {"type": "integer"}, "role": {"enum": ["admin", "user"]},
    "tags": {"type": "array", "items": {"type": "string"}}}, "required": ["name", "age", "role"]}})";
constexpr char kRecord[] =
    R"({"name": "Ada Lovelace of London", "age": 36, "role": "admin", "tags": ["maths", "poetry"]}, )";

absl::Duration CpuTime(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return absl::DurationFromTimespec(time);
}

class ScriptedExecutor final : public Executor {
 public:
  ScriptedExecutor(ModelInfo info, std::vector<int32_t> script)
      : info_(std::move(info)), script_(std::move(script)) {}

  const ModelInfo& info() const override { return info_; }
  absl::Status Health() const override { return absl::OkStatus(); }
  absl::StatusOr<AdapterInfo> LoadAdapter(AdapterHandle, const AdapterSource&) override {
    return absl::UnimplementedError("no adapters");
  }
  void UnloadAdapter(AdapterHandle) override {}

  std::future<absl::StatusOr<StepResult>> Submit(StepPlan plan) override {
    std::packaged_task<absl::StatusOr<StepResult>()> step(
        [this, plan = std::move(plan)] { return Run(plan); });
    auto result = step.get_future();
    thread_.Post(std::move(step));
    return result;
  }

 private:
  absl::StatusOr<StepResult> Run(const StepPlan& plan) const {
    absl::SleepFor(absl::GetFlag(FLAGS_step_time));
    StepResult result;
    for (const HeadRow& row : plan.head_rows) {
      const int32_t token = script_[plan.positions[row.row] + 1 - kPromptTokens];
      const TokenBits* mask = plan.MaskOf(row);
      if (mask != nullptr && !mask->Has(token)) return Invalid("a mask lacks a valid token");
      result.head_rows.push_back({.token = token});
    }
    return result;
  }

  const ModelInfo info_;
  const std::vector<int32_t> script_;
  WorkerPool thread_{1};
};

// The step thread calls this, so it can read that thread's clock.
struct Sink final : SubmissionSink {
  explicit Sink(int sequences) : open(sequences) {}

  bool Wants(int32_t) const override { return true; }
  void OnTokens(std::vector<TokenEvent> events) override {
    if (!first) first = CpuTime(CLOCK_THREAD_CPUTIME_ID);
    if (events.back().ending == Ending::kNone) return;
    last = CpuTime(CLOCK_THREAD_CPUTIME_ID);
    open.DecrementCount();
  }
  void OnRecalled(std::vector<int32_t>) override {}
  void OnError(absl::Status status) override {
    error.Update(status);
    open.DecrementCount();
  }

  std::optional<absl::Duration> first;
  absl::Duration last;
  absl::Status error;
  absl::BlockingCounter open;
};

absl::Status Measure(const char* label, const Grammar* grammar,
                     const std::vector<int32_t>& script) {
  const int32_t sequences = absl::GetFlag(FLAGS_sequences), tokens = absl::GetFlag(FLAGS_steps);
  ScriptedExecutor executor({.max_positions = kPromptTokens + tokens,
                             .max_step_tokens = sequences * kPromptTokens,
                             .kv_blocks = 1 << 20,
                             .kv_block_tokens = 16},
                            script);
  const auto sink = std::make_shared<Sink>(sequences);
  const absl::Duration began = CpuTime(CLOCK_PROCESS_CPUTIME_ID);
  Engine engine(executor, {});
  for (int32_t i = 0; i < sequences; ++i) {
    SequenceRequest request{.prompt = std::vector<int32_t>(kPromptTokens, i), .max_tokens = tokens};
    if (grammar != nullptr) request.constraint = grammar->NewAnswer({});
    RETURN_IF_ERROR(engine.Submit({.sequences = {std::move(request)}, .sink = sink}));
  }
  sink->open.Wait();
  RETURN_IF_ERROR(sink->error);
  const int64_t steps = engine.stats().steps;
  std::printf("%-14s %4ld steps; a step takes %.3f ms of the step thread and %.3f ms of all\n",
              label, steps, absl::ToDoubleMilliseconds((sink->last - *sink->first) / steps),
              absl::ToDoubleMilliseconds((CpuTime(CLOCK_PROCESS_CPUTIME_ID) - began) / steps));
  return absl::OkStatus();
}

absl::Status Run() {
  ASSIGN_OR_RETURN(const auto tokenizer, Tokenizer::Load(absl::GetFlag(FLAGS_model)));
  int32_t size = 0;
  while (tokenizer->texts().Find(size) != nullptr) ++size;
  v1::Constraint constraint;
  constraint.set_json_schema(kSchema);
  const auto vocabulary = std::make_shared<GrammarVocabulary>(tokenizer->texts(), size);
  const absl::Duration began = CpuTime(CLOCK_PROCESS_CPUTIME_ID);
  ASSIGN_OR_RETURN(const auto grammar, Grammar::Compile(constraint, vocabulary, absl::Minutes(1)));
  std::printf("%d tokens; the schema compiles in %.0f ms, to %ld KiB\n", size,
              absl::ToDoubleMilliseconds(CpuTime(CLOCK_PROCESS_CPUTIME_ID) - began),
              grammar->bytes() >> 10);

  std::string text = "[";
  for (int32_t i = 0; i < absl::GetFlag(FLAGS_steps); ++i) text += kRecord;
  ASSIGN_OR_RETURN(const std::vector<int32_t> script, tokenizer->Encode(text, false));
  RETURN_IF_ERROR(Measure("unconstrained", nullptr, script));
  return Measure("constrained", grammar.get(), script);
}

}  // namespace
}  // namespace loraplex

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  const absl::Status status = loraplex::Run();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
