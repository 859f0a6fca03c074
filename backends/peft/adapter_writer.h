#ifndef LORAPLEX_BACKENDS_PEFT_ADAPTER_WRITER_H_
#define LORAPLEX_BACKENDS_PEFT_ADAPTER_WRITER_H_

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "backends/models/lora_targets.h"
#include "gtest/gtest.h"

namespace loraplex {

inline std::filesystem::path NewTestFolder() {
  std::string name = testing::TempDir() + "/XXXXXX";
  return mkdtemp(name.data());
}

// An AdapterWriter writes a PEFT folder for a test. Its float32 tensors are drawn in order, with
// the rank as the seed, and are large enough to make attention sharp.
class AdapterWriter {
 public:
  explicit AdapterWriter(int rank) : rank_(rank), random_(rank) {}

  void AddLora(const std::string& module, int outputs, int inputs) {
    targets_.push_back(absl::StrCat("\"", module, "\""));
    Add(module + ".lora_A.weight", {rank_, inputs}, 1 / std::sqrt(inputs));
    const bool sharp = module.ends_with("q_proj") || module.ends_with("k_proj") ||
                       module.ends_with("q_b_proj") || module.ends_with("in_proj_qkv");
    Add(module + ".lora_B.weight", {outputs, rank_}, (sharp ? 1.5f : 0.1f) / std::sqrt(rank_));
  }

  // It leaves out one part of each of Llama's merged products.
  void AddProjections(const std::vector<LoraTarget>& targets) {
    for (const auto& [module, inputs, outputs] : targets) {
      if (module.ends_with(".v_proj") || module.ends_with(".gate_proj")) continue;
      AddLora(module, outputs, inputs);
    }
  }

  void Replace(const std::string& module, const std::vector<int>& shape, float deviation) {
    saved_.push_back(absl::StrCat("\"", module, "\""));
    Add(module + ".weight", shape, deviation);
  }

  void Add(const std::string& name, const std::vector<int>& shape, float deviation) {
    const size_t first = values_.size();
    std::generate_n(std::back_inserter(values_), shape[0] * (shape.size() > 1 ? shape[1] : 1),
                    [&] { return std::normal_distribution<float>(0, deviation)(random_); });
    entries_.push_back(absl::StrCat(R"("base_model.model.)", name, R"(": {"dtype": "F32", )",
                                    R"("shape": [)", absl::StrJoin(shape, ","),
                                    R"(], "data_offsets": [)", 4 * first, ",", 4 * values_.size(),
                                    "]}"));
  }

  // `fields` are more of the config's, each with a comma after it.
  std::filesystem::path Write(std::string_view fields = "") const {
    std::filesystem::path folder = NewTestFolder();
    std::ofstream(folder / "adapter_config.json")
        << "{" << fields << R"("peft_type": "LORA", "r": )" << rank_ << R"(, "lora_alpha": )"
        << rank_ << R"(, "target_modules": [)" << absl::StrJoin(targets_, ",")
        << R"(], "modules_to_save": [)" << absl::StrJoin(saved_, ",") << "]}";
    const std::string header = absl::StrCat("{", absl::StrJoin(entries_, ","), "}");
    const uint64_t size = header.size();
    std::ofstream file(folder / "adapter_model.safetensors", std::ios::binary);
    file.write(reinterpret_cast<const char*>(&size), sizeof(size)) << header;
    file.write(reinterpret_cast<const char*>(values_.data()), 4 * std::ssize(values_));
    return folder;
  }

 private:
  int rank_;
  std::mt19937 random_;
  std::vector<std::string> targets_, saved_, entries_;
  std::vector<float> values_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PEFT_ADAPTER_WRITER_H_
