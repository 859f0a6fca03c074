// Checks what follows from a description. Whole families are compared with transformers under
// tests/.

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <set>

#include "absl/strings/str_cat.h"
#include "backends/models/cache_layout.h"
#include "backends/models/module_table.h"
#include "backends/models/read_description.h"
#include "common/status_testing.h"

namespace loraplex {
namespace {

using testing::ElementsAre;

absl::StatusOr<ModelDescription> Describe(std::string_view fields) {
  std::string folder = testing::TempDir() + "/XXXXXX";
  std::ofstream(std::filesystem::path(mkdtemp(folder.data())) / "config.json")
      << "{" << fields << "}";
  return ReadModelDescription(folder);
}

std::vector<int32_t> Windows(const CacheLayout& layout) {
  std::vector<int32_t> windows;
  windows.reserve(layout.groups.size());
  for (const CacheGroupInfo& group : layout.groups) windows.push_back(group.window);
  return windows;
}

// No two layers of a group may share a store, and each layer's group has its window.
void ExpectSound(const ModelDescription& model, const CacheLayout& layout) {
  std::set<std::pair<int32_t, int32_t>> taken;
  for (size_t layer = 0; layer < model.blocks.size(); ++layer) {
    const auto [group, store] = layout.places.at(layer);
    EXPECT_TRUE(taken.emplace(group, store).second);
    EXPECT_LT(store, layout.stores);
    EXPECT_EQ(layout.groups.at(group).window, model.blocks[layer].attention.scores.window);
  }
}

TEST(CacheLayoutTest, LayersThatAreAllAlikeFormOneGroup) {
  ASSERT_OK_AND_ASSIGN(const ModelDescription model, Describe(R"("model_type": "mistral")"));
  const CacheLayout layout = LayOutCache(model);
  EXPECT_THAT(Windows(layout), ElementsAre(4096));
  EXPECT_EQ(layout.stores, 32);
  ExpectSound(model, layout);
}

TEST(CacheLayoutTest, AWindowThatNoContextFillsIsNone) {
  ASSERT_OK_AND_ASSIGN(const ModelDescription model,
                       Describe(R"("model_type": "mistral", "max_position_embeddings": 4096)"));
  EXPECT_THAT(Windows(LayOutCache(model)), ElementsAre(0));
}

// These are the depths and windows of the published sizes.
TEST(CacheLayoutTest, Gemma3HoldsAtMostAThirdOfFullAttentionAtEightWindows) {
  for (const auto& [layers, window] :
       {std::pair(18, 512), {26, 512}, {34, 1024}, {48, 1024}, {62, 1024}}) {
    SCOPED_TRACE(layers);
    ASSERT_OK_AND_ASSIGN(
        const ModelDescription model,
        Describe(absl::StrCat(R"("model_type": "gemma3_text", "num_hidden_layers": )", layers,
                              R"(, "sliding_window": )", window)));
    const CacheLayout layout = LayOutCache(model);
    ExpectSound(model, layout);
    int64_t held = 0;
    for (const CacheGroupInfo& group : layout.groups) {
      // A window may reach into one more block than it fills.
      held += layout.stores * (group.window > 0 ? group.window + kKvBlockTokens : 8 * window);
    }
    EXPECT_LE(3 * held, layers * 8 * window);
  }
}

TEST(CacheLayoutTest, LayersWithOtherHeadsShareNoStore) {
  ASSERT_OK_AND_ASSIGN(ModelDescription model,
                       Describe(R"("model_type": "gemma3_text", "num_hidden_layers": 6)"));
  model.blocks[5].attention.head_dim = 512;
  for (const CacheLayout& layout : {LayOutCache(model), LayOutCacheForOneStep(model)}) {
    EXPECT_EQ(std::ranges::count(layout.places, layout.places[5].store, &CacheLayout::Place::store),
              1);
  }
}

TEST(ModuleTableTest, ANormAfterABranchFeedsNothing) {
  ASSERT_OK_AND_ASSIGN(const ModelDescription model, Describe(R"("model_type": "gemma3_text")"));
  const ModuleTable modules = ListModules(model);
  EXPECT_EQ(modules.at("model.layers.0.mlp.up_proj").feeder.module,
            "model.layers.0.pre_feedforward_layernorm");
  for (const auto& [name, module] : modules) {
    EXPECT_THAT(module.feeder.module, testing::Not(testing::HasSubstr(".post_"))) << name;
  }
}

TEST(ModuleNamesTest, EveryWrappingLeadsToOneName) {
  ASSERT_OK_AND_ASSIGN(const ModelDescription model, Describe(R"("model_type": "gemma3")"));
  const ModuleNames& names = model.names;
  for (const char* body : {"model", "model.language_model", "language_model.model"}) {
    const std::string path = absl::StrCat(body, ".layers.3.mlp.up_proj");
    EXPECT_EQ(names.Canonical(path), "model.layers.3.mlp.up_proj");
    EXPECT_EQ(names.Rewrap("model.layers.3.mlp.up_proj", names.WrappingOf(path)), path);
  }
  EXPECT_EQ(names.Canonical("language_model.lm_head.weight"), "lm_head.weight");
  EXPECT_EQ(names.Canonical("model.language_models.norm"), "model.language_models.norm");
  EXPECT_EQ(names.TowerOf("model.vision_tower.encoder.layers.0.mlp.fc1"), "vision_tower");
  EXPECT_EQ(names.TowerOf("model.layers.0.vision_tower"), "");
}

}  // namespace

}  // namespace loraplex
