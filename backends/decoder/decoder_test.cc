#include "backends/decoder/decoder.h"

#include <cstdlib>
#include <fstream>

#include "ATen/ops/empty.h"
#include "backends/collectives/shared_memory_group.h"
#include "backends/kernels/cpu/cpu_kernels.h"
#include "backends/models/read_description.h"
#include "common/status_testing.h"

namespace loraplex {
namespace {

constexpr int64_t kHidden = 24, kTokens = 50, kLayers = 4;

absl::StatusOr<ModelDescription> Describe(std::string_view model_type) {
  std::string folder = testing::TempDir() + "/XXXXXX";
  std::ofstream(std::filesystem::path(mkdtemp(folder.data())) / "config.json")
      << R"({"model_type": ")" << model_type << R"(", "vocab_size": 50, "hidden_size": 24,
          "intermediate_size": 40, "num_hidden_layers": 4, "num_attention_heads": 4,
          "num_key_value_heads": 2, "head_dim": 6, "sliding_window": 3})";
  return ReadModelDescription(folder);
}

// Runs one prompt through the layers, cut at `cuts`, and returns every row's logits.
at::Tensor LogitsInRanges(const ModelDescription& model, const std::vector<int64_t>& cuts) {
  const std::shared_ptr<Group> group = SharedMemoryGroups(1, Fusion::kAlways).value()[0];
  const std::unique_ptr<Kernels> kernels = NewCpuKernels(at::kFloat, 1);
  const std::unique_ptr<Checkpoint> checkpoint = RandomCheckpoint();
  BaseModules base;
  AdapterSites sites;
  Loader loader{*checkpoint, *kernels, base, sites};
  const Decoder decoder = Decoder::Load(loader, *group, model, ExpertPlacement::kSliced).value();

  const CacheLayout layout = LayOutCache(model);
  StepPlan plan{
      .tokens = {3, 1, 4, 15, 9, 26}, .positions = {0, 1, 2, 3, 4, 5}, .sequences = {{0, 6}}};
  for (int32_t block = 0; block < std::ssize(layout.groups); ++block)
    plan.block_tables.push_back({block});
  const std::vector<KvCache> caches =
      decoder.NewCaches(*kernels, layout, std::ssize(layout.groups));
  Scratch scratch(kernels->activations());
  const Pass pass{*kernels, scratch};
  const Decoder::Step step{.plan = plan, .tokens = scratch.Upload(plan.tokens), .caches = caches};

  const at::Tensor hidden = at::empty({6, kHidden});
  at::Tensor logits = at::empty({6, kTokens});
  EXPECT_OK(decoder.Embed(pass, step, hidden));
  for (size_t i = 0; i + 1 < cuts.size(); ++i) {
    EXPECT_OK(decoder.RunLayers(pass, step, {cuts[i], cuts[i + 1]}, hidden));
  }
  EXPECT_OK(decoder.Logits(pass, hidden, logits));
  return logits;
}

// Their norms stand before a branch, after it, and on both sides.
TEST(DecoderTest, AnyRangesOfLayersGiveTheSameBits) {
  for (const char* model_type : {"llama", "olmo3", "gemma2"}) {
    SCOPED_TRACE(model_type);
    ASSERT_OK_AND_ASSIGN(const ModelDescription model, Describe(model_type));
    const at::Tensor whole = LogitsInRanges(model, {0, kLayers});
    EXPECT_TRUE(LogitsInRanges(model, {0, 1, 1, 3, kLayers}).equal(whole));
    EXPECT_FALSE(LogitsInRanges(model, {0, kLayers - 1}).equal(whole));
  }
}

TEST(DecoderTest, EachLayerHasItsOwnHeads) {
  ASSERT_OK_AND_ASSIGN(ModelDescription model, Describe("mistral"));
  AttentionSpec& attention = model.blocks[2].attention;
  attention.heads = 2;
  attention.kv_heads = 1;
  attention.head_dim = 12;
  const at::Tensor one_group = LogitsInRanges(model, {0, kLayers});
  EXPECT_TRUE(one_group.isfinite().all().item<bool>());
  // The rows that do not yet fill the window stay as they are without it.
  attention.scores.window = 0;
  const at::Tensor two_groups = LogitsInRanges(model, {0, kLayers});
  EXPECT_TRUE(Rows(two_groups, {0, 3}).equal(Rows(one_group, {0, 3})));
  EXPECT_FALSE(two_groups.equal(one_group));
}

}  // namespace

}  // namespace loraplex
