// Runs classifiers and embeddings through whole executors on the tuned CPU kernels. tests/parity
// compares them with transformers and PEFT.

#include <algorithm>
#include <cmath>
#include <fstream>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/strip.h"
#include "backends/models/lora_targets.h"
#include "backends/parallel/create_executor.h"
#include "backends/peft/adapter_writer.h"
#include "common/status_testing.h"

namespace loraplex {
namespace {

using absl::StatusCode;
using enum ReadoutKind;

constexpr int kHidden = 32, kTokens = 80, kRank = 3;
// A prompt fits in one block.
constexpr int32_t kPromptTokens = 19;
constexpr AdapterHandle kBase = 0;

constexpr char kLlama[] = R"("model_type": "llama", "tie_word_embeddings": true)";
constexpr char kMoe[] = R"("model_type": "qwen3_moe", "head_dim": 8, "num_experts": 3,
    "num_experts_per_tok": 2, "moe_intermediate_size": 16)";
// Its last two layers keep no KV, and run on the wanted rows alone.
constexpr char kGemma4[] = R"("model_type": "gemma4_text", "head_dim": 8, "global_head_dim": 16,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
    "sliding_window": 5, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 80)";

constexpr char kSequenceTask[] = R"("task_type": "SEQ_CLS",)";
constexpr char kTokenTask[] = R"("task_type": "TOKEN_CLS",)";
constexpr char kEmbeddingTask[] = R"("task_type": "FEATURE_EXTRACTION",)";

// A Piece is a chunk of one prompt, whose rows from position `read_from` on are read. If `scores`
// is set, they are head rows that score token 5.
struct Piece {
  AdapterHandle adapter = kBase;
  ReadoutKind kind = kHiddenStates;
  int32_t begin = 0;
  int32_t end = kPromptTokens;
  int32_t read_from = 0;
  bool scores = false;
};

class Model {
 public:
  explicit Model(const char* family, int ranks = 1, Precision dtype = Precision::kFloat32) {
    std::ofstream(folder_ / "config.json")
        << "{" << family << R"(, "vocab_size": 80, "hidden_size": 32, "intermediate_size": 48,
           "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 4})";
    executor_ = CreateExecutor({.model_folder = folder_,
                                .random_weights = true,
                                .device = DeviceChoice::kCpu,
                                .dtype = dtype,
                                .threads = ranks,
                                .kv_cache_bytes = 1 << 22,
                                .tensor_parallel = ranks})
                    .value();
  }

  const ModelInfo& info() const { return executor_->info(); }

  // Every call gives the same LoRA. A bare model's paths lack their start.
  AdapterWriter Lora(bool bare = false) const {
    std::vector<LoraTarget> targets = ProjectionsOf(folder_).value();
    for (LoraTarget& target : targets) {
      if (bare) target.module = std::string(absl::StripPrefix(target.module, "model."));
    }
    AdapterWriter writer(kRank);
    writer.AddProjections(targets);
    return writer;
  }

  AdapterWriter WithHead(const std::string& head, int outputs) const {
    AdapterWriter writer = Lora();
    writer.Replace(head, {outputs, kHidden}, 0.2);
    return writer;
  }

  absl::StatusOr<AdapterInfo> Try(const std::filesystem::path& adapter) {
    return executor_->LoadAdapter(++last_handle_, {adapter});
  }

  AdapterHandle Load(const std::filesystem::path& adapter) {
    EXPECT_OK(Try(adapter));
    return last_handle_;
  }

  // Each piece has the blocks of its place in the list.
  absl::StatusOr<StepResult> Step(const std::vector<Piece>& pieces) {
    StepPlan plan;
    plan.block_tables.resize(info().cache_groups.size());
    int32_t block = 0;
    for (const auto& [adapter, kind, begin, end, read_from, scores] : pieces) {
      const auto first = static_cast<int32_t>(plan.tokens.size());
      plan.sequences.push_back({first, end - begin, static_cast<int32_t>(plan.sequences.size())});
      for (std::vector<int32_t>& table : plan.block_tables) table.push_back(block++);
      if (adapter != kBase) plan.segments.push_back({adapter, first, end - begin});
      for (int32_t position = begin; position < end; ++position) {
        plan.tokens.push_back((7 * position + 1) % kTokens);
        plan.positions.push_back(position);
        if (!scores || position < read_from) continue;
        plan.head_rows.push_back({.row = first + position - begin, .token = 5, .logprob = true});
      }
      const int32_t read = std::max(begin, read_from);
      if (!scores && read < end) plan.readouts.push_back({first + read - begin, end - read, kind});
    }
    return executor_->Submit(std::move(plan)).get();
  }

  ReadoutResult Read(const Piece& piece) { return Step({piece}).value().readouts.at(0); }

 private:
  const std::filesystem::path folder_ = NewTestFolder();
  std::unique_ptr<Executor> executor_;
  AdapterHandle last_handle_ = kBase;
};

TEST(ReadoutTest, AHeadWithTheVocabularysWeightsGivesItsLogits) {
  for (const auto& [family, ranks] :
       {std::pair<const char*, int>(kLlama, 1), {kLlama, 2}, {kMoe, 2}, {kGemma4, 1}}) {
    SCOPED_TRACE(family);
    Model model(family, ranks);
    const AdapterHandle generator = model.Load(model.WithHead("lm_head", kTokens).Write());
    const AdapterHandle tagger = model.Load(model.WithHead("score", kTokens).Write(kTokenTask));
    ASSERT_OK_AND_ASSIGN(const StepResult result,
                         model.Step({{.adapter = tagger, .kind = kLabels, .read_from = 4},
                                     {.adapter = generator, .read_from = 4, .scores = true}}));
    ASSERT_EQ(result.head_rows.size(), kPromptTokens - 4);
    const std::vector<float>& logits = result.readouts.at(0).logits;
    ASSERT_EQ(logits.size(), result.head_rows.size() * kTokens);
    for (size_t row = 0; row < result.head_rows.size(); ++row) {
      double total = 0;
      for (int token = 0; token < kTokens; ++token)
        total += std::exp(logits[row * kTokens + token]);
      EXPECT_NEAR(logits[row * kTokens + 5] - std::log(total), result.head_rows[row].logprob, 1e-5);
    }
  }
}

// The final norm's weights are within 0.035 of one.
TEST(ReadoutTest, HiddenStatesFollowTheFinalNorm) {
  Model model(kLlama);
  EXPECT_EQ(model.info().hidden_size, kHidden);
  const std::vector<double> last = model.Read({.read_from = kPromptTokens - 1}).sums;
  ASSERT_EQ(last.size(), kHidden);
  double squares = 0;
  for (const double value : last) squares += value * value;
  EXPECT_NEAR(std::sqrt(squares / kHidden), 1, 0.04);
}

TEST(ReadoutTest, ChunksAndNeighboursChangeNoBit) {
  for (const char* family : {kLlama, kMoe, kGemma4}) {
    SCOPED_TRACE(family);
    Model model(family, family == kMoe ? 2 : 1,
                family == kLlama ? Precision::kBFloat16 : Precision::kFloat32);
    AdapterWriter writer = model.WithHead("score", 50);
    writer.Add("score.bias", {50}, 1);
    const AdapterHandle tagger = model.Load(writer.Write(kTokenTask));
    const AdapterHandle plain = model.Load(model.Lora().Write());
    const ReadoutResult labels = model.Read({.adapter = tagger, .kind = kLabels});
    const ReadoutResult hidden = model.Read({.adapter = plain, .read_from = 3});
    const float logprob =
        model.Step({{.read_from = kPromptTokens - 1, .scores = true}})->head_rows.at(0).logprob;

    for (const int32_t rows : {1, 2, 7, kPromptTokens}) {
      std::vector<float> logits;
      std::vector<double> sums(kHidden);
      StepResult result;
      for (int32_t begin = 0; begin < kPromptTokens; begin += rows) {
        const int32_t end = std::min(begin + rows, kPromptTokens);
        result = model
                     .Step({{tagger, kLabels, begin, end},
                            {kBase, kHiddenStates, begin, end, kPromptTokens - 1, true},
                            {plain, kHiddenStates, begin, end, 3}})
                     .value();
        const std::vector<float>& more = result.readouts.at(0).logits;
        logits.insert(logits.end(), more.begin(), more.end());
        if (end <= 3) continue;
        std::ranges::transform(sums, result.readouts.at(1).sums, sums.begin(), std::plus());
      }
      EXPECT_EQ(logits, labels.logits) << rows;
      EXPECT_EQ(sums, hidden.sums) << rows;
      EXPECT_EQ(result.head_rows.at(0).logprob, logprob) << rows;
    }
  }
}

// The rows of so many labels take two pieces.
TEST(ReadoutTest, AHeadMayHaveAnyNumberOfLabels) {
  constexpr int kLabelCount = 60001;
  Model model(kLlama);
  const AdapterHandle tagger = model.Load(model.WithHead("score", kLabelCount).Write(kTokenTask));
  const std::vector<float> all = model.Read({.adapter = tagger, .kind = kLabels}).logits;
  ASSERT_EQ(all.size(), kPromptTokens * kLabelCount);
  const std::vector<float> last =
      model.Read({.adapter = tagger, .kind = kLabels, .read_from = kPromptTokens - 1}).logits;
  EXPECT_TRUE(std::equal(all.end() - kLabelCount, all.end(), last.begin(), last.end()));
}

TEST(ReadoutTest, AnOverflowSpoilsOnlyItsOwnReadout) {
  Model model(kLlama);
  AdapterWriter writer = model.Lora();
  writer.Replace("score", {50, kHidden}, 5e37);
  const AdapterHandle huge = model.Load(writer.Write(kSequenceTask));
  ASSERT_OK_AND_ASSIGN(const StepResult result, model.Step({{huge, kLabels}, {kBase}}));
  EXPECT_FALSE(result.readouts.at(0).finite);
  EXPECT_TRUE(result.readouts.at(1).finite);
}

TEST(ReadoutTest, LabelsWithoutAClassifierAreAnError) {
  Model model(kLlama);
  EXPECT_THAT(model.Step({{kBase, kLabels}}), FailsWith(StatusCode::kInternal, "classifier"));
}

TEST(AdapterTaskTest, ABareModelsKeysMeanTheSameModules) {
  Model model(kLlama);
  const std::vector<double> expected = model.Read({model.Load(model.Lora().Write())}).sums;
  EXPECT_NE(model.Read({kBase}).sums, expected);
  for (const char* fields : {kEmbeddingTask, ""}) {
    const std::filesystem::path folder = model.Lora(/*bare=*/true).Write(fields);
    EXPECT_EQ(model.Try(folder).value().task, AdapterTask::kEmbed);
    EXPECT_EQ(model.Read({model.Load(folder)}).sums, expected);
  }

  const auto with_alpha = [&](bool bare, const char* pattern) {
    const std::string fields =
        absl::StrCat(kEmbeddingTask, R"("alpha_pattern": {")", pattern, R"(": 9},)");
    return model.Read({model.Load(model.Lora(bare).Write(fields))}).sums;
  };
  EXPECT_NE(with_alpha(true, "^layers.0.*"), expected);
  EXPECT_EQ(with_alpha(true, "^layers.0.*"), with_alpha(false, "^model.layers.0.*"));
  EXPECT_EQ(with_alpha(true, "^model.layers.0.*"), expected);
}

TEST(AdapterTaskTest, AClassifierCostsItsHeadAndCannotBeMixed) {
  Model model(kLlama);
  ASSERT_OK_AND_ASSIGN(const AdapterInfo plain, model.Try(model.Lora().Write()));
  ASSERT_OK_AND_ASSIGN(const AdapterInfo classifier,
                       model.Try(model.WithHead("score", 50).Write(kSequenceTask)));
  EXPECT_EQ(plain.task, AdapterTask::kGenerate);
  EXPECT_EQ(plain.labels, 0);
  EXPECT_EQ(classifier.task, AdapterTask::kClassifySequence);
  EXPECT_EQ(classifier.labels, 50);
  EXPECT_GE(classifier.bytes - plain.bytes, 50 * kHidden * 4);
  EXPECT_LE(classifier.bytes - plain.bytes, 64 * kHidden * 4);
  EXPECT_NE(classifier.not_mixable, "");
}

TEST(AdapterTaskTest, ALargerVocabularyNeedsNoVocabularyHead) {
  Model model(kMoe);
  AdapterWriter writer = model.Lora();
  writer.Replace("model.embed_tokens", {kTokens + 1, kHidden}, 0.02);
  EXPECT_THAT(model.Try(writer.Write()), FailsWith(StatusCode::kInvalidArgument, "lm_head"));
  writer.Replace("score", {2, kHidden}, 0.2);
  ASSERT_OK_AND_ASSIGN(const AdapterInfo info, model.Try(writer.Write(kSequenceTask)));
  EXPECT_EQ(info.vocab_size, kTokens + 1);
}

TEST(AdapterTaskTest, WithoutATaskTheTrainedClassDecides) {
  Model model(kLlama);
  const auto of_class = [](const char* name, const char* library) {
    return absl::StrCat(R"("auto_mapping": {"base_model_class": ")", name,
                        R"(", "parent_library": ")", library, R"("},)");
  };
  const char* const llama = "transformers.models.llama.modeling_llama";
  const AdapterWriter writer = model.WithHead("score", 2);
  EXPECT_EQ(model.Try(writer.Write(of_class("LlamaForTokenClassification", llama))).value().task,
            AdapterTask::kClassifyTokens);
  EXPECT_EQ(model.Try(writer.Write(of_class("LlamaForSequenceClassification", llama))).value().task,
            AdapterTask::kClassifySequence);
  const std::string llm2vec = of_class("LlamaBiModel", "llm2vec.models.bidirectional_llama");
  EXPECT_THAT(model.Try(model.Lora(/*bare=*/true).Write(llm2vec)),
              FailsWith(StatusCode::kInvalidArgument, "\"LlamaBiModel\" needs bidirectional"));
  const std::string remote = of_class("EncoderModel", "transformers_modules.acme.modeling");
  EXPECT_THAT(model.Try(model.Lora(/*bare=*/true).Write(remote)),
              FailsWith(StatusCode::kInvalidArgument, "is no class of transformers"));
}

TEST(AdapterTaskTest, FilesThatDoNotFitTheirTaskAreRefused) {
  Model model(kLlama);
  const auto expect_refused = [&](const AdapterWriter& writer, const char* fields,
                                  const char* reason) {
    EXPECT_THAT(model.Try(writer.Write(fields)), FailsWith(StatusCode::kInvalidArgument, reason));
  };
  const AdapterWriter classifier = model.WithHead("score", 2);
  expect_refused(model.Lora(), kSequenceTask, "no score.weight");
  expect_refused(model.Lora(), R"("task_type": "QUESTION_ANS",)", "task_type");
  expect_refused(model.Lora(/*bare=*/true), R"("task_type": "CAUSAL_LM",)", "FEATURE_EXTRACTION");
  expect_refused(classifier, "", "SEQ_CLS or TOKEN_CLS");
  expect_refused(classifier, kEmbeddingTask, "SEQ_CLS or TOKEN_CLS");
  expect_refused(classifier, R"("task_type": "SEQ_CLS", "alora_invocation_tokens": [1],)",
                 "only with task_type CAUSAL_LM");

  AdapterWriter with_lora = classifier;
  with_lora.AddLora("score", 2, kHidden);
  expect_refused(with_lora, kSequenceTask, "score.lora_A.weight");
  AdapterWriter with_wrong_bias = classifier;
  with_wrong_bias.Add("score.bias", {3}, 1);
  expect_refused(with_wrong_bias, kTokenTask, "score.bias");
  AdapterWriter too_wide = model.Lora();
  too_wide.Replace("score", {2, kHidden + 1}, 1);
  expect_refused(too_wide, kSequenceTask, "needs [2, 32]");
}

}  // namespace
}  // namespace loraplex
