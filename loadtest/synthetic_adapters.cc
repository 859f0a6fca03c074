#include "loadtest/synthetic_adapters.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cerrno>
#include <cmath>
#include <fstream>
#include <future>
#include <random>
#include <set>
#include <system_error>
#include <thread>
#include <vector>

#include "common/status_macros.h"
#include "hwy/base.h"
#include "loadtest/workload.h"
#include "nlohmann/json.hpp"

namespace loraplex {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr int kMaxRank = 512;
// The size of a delta, as a share of its layer's input.
constexpr float kStrength = 0.05f;

struct Tensor {
  std::string name;
  int64_t rows;
  int64_t columns;
  float magnitude;
};

// Each weight has a random sign, and from half to one and a half times the tensor's magnitude.
template <typename Element>
void WriteWeights(const Tensor& tensor, std::mt19937_64& random, std::ostream& file) {
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::vector<Element> weights(tensor.rows * tensor.columns);
  for (Element& weight : weights) {
    const float draw = uniform(random);
    weight = hwy::ConvertScalarTo<Element>(tensor.magnitude * (draw + std::copysign(0.5f, draw)));
  }
  file.write(reinterpret_cast<const char*>(weights.data()), weights.size() * sizeof(Element));
}

struct Format {
  AdapterDtype dtype;
  std::string_view name;
  std::string_view safetensors_dtype;
  int64_t element_bytes;
  void (*write)(const Tensor&, std::mt19937_64&, std::ostream&);
};

constexpr Format kFormats[] = {
    {AdapterDtype::kFloat32, "float32", "F32", 4, WriteWeights<float>},
    {AdapterDtype::kBFloat16, "bfloat16", "BF16", 2, WriteWeights<hwy::bfloat16_t>},
    {AdapterDtype::kFloat16, "float16", "F16", 2, WriteWeights<hwy::float16_t>},
};

std::vector<Tensor> TensorsOf(std::span<const LoraTarget> targets, int rank) {
  std::vector<Tensor> tensors;
  for (const LoraTarget& target : targets) {
    const std::string stem = "base_model.model." + target.module;
    tensors.push_back({stem + ".lora_A.weight", rank, target.inputs,
                       1 / std::sqrt(static_cast<float>(target.inputs))});
    tensors.push_back({stem + ".lora_B.weight", target.outputs, rank,
                       kStrength / std::sqrt(static_cast<float>(rank))});
  }
  return tensors;
}

// Everything in a safetensors file that comes before the first weight.
std::string HeaderOf(std::span<const Tensor> tensors, const Format& format) {
  json entries;
  entries["__metadata__"]["format"] = "pt";
  int64_t offset = 0;
  for (const Tensor& tensor : tensors) {
    const int64_t end = offset + tensor.rows * tensor.columns * format.element_bytes;
    entries[tensor.name] = {{"dtype", format.safetensors_dtype},
                            {"shape", {tensor.rows, tensor.columns}},
                            {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = entries.dump();
  text.resize(hwy::RoundUpTo(text.size(), 8), ' ');
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text;
}

std::string ConfigOf(const SyntheticAdapters& adapters, std::span<const LoraTarget> targets) {
  std::set<std::string> modules;
  for (const LoraTarget& target : targets) {
    modules.insert(target.module.substr(target.module.rfind('.') + 1));
  }
  const json config = {{"peft_type", "LORA"},
                       {"task_type", "CAUSAL_LM"},
                       {"base_model_name_or_path", adapters.base_model},
                       {"r", adapters.rank},
                       {"lora_alpha", adapters.rank},
                       {"target_modules", modules}};
  return config.dump(2, ' ', /*ensure_ascii=*/false, json::error_handler_t::replace) + "\n";
}

template <typename Fill>
absl::Status WriteFile(const std::filesystem::path& path, const Fill& fill) {
  std::ofstream file(path, std::ios::binary);
  if (file) fill(file);
  if (file) file.close();
  return file ? absl::OkStatus() : absl::ErrnoToStatus(errno == 0 ? EIO : errno, path.string());
}

}  // namespace

absl::StatusOr<AdapterDtype> ParseAdapterDtype(std::string_view name) {
  const Format* format = std::ranges::find(kFormats, name, &Format::name);
  if (format != std::end(kFormats)) return format->dtype;
  return Invalid("--adapter_dtype must be float32, bfloat16 or float16");
}

absl::Status WriteSyntheticAdapters(const SyntheticAdapters& adapters,
                                    std::span<const LoraTarget> targets,
                                    const std::filesystem::path& folder) {
  const Format* format = std::ranges::find(kFormats, adapters.dtype, &Format::dtype);
  if (adapters.rank < 1 || adapters.rank > kMaxRank) {
    return Invalid("--adapter_rank must be from 1 to ", kMaxRank);
  }
  if (adapters.count < 1 || adapters.count > kMaxWorkloadCount) {
    return Invalid("--num_adapters must be from 1 to ", kMaxWorkloadCount);
  }
  if (adapters.prefix.find('/') != std::string::npos) {
    return Invalid("--adapter_prefix must not hold a slash");
  }
  for (int index = 0; index < adapters.count; ++index) {
    const std::filesystem::path path = folder / AdapterName(adapters.prefix, index);
    if (std::error_code error; std::filesystem::exists(path, error)) {
      return absl::AlreadyExistsError(path.string() + " exists already");
    }
  }

  const std::vector<Tensor> tensors = TensorsOf(targets, adapters.rank);
  const std::string header = HeaderOf(tensors, *format);
  const std::string config = ConfigOf(adapters, targets);
  const auto write = [&](int index) -> absl::Status {
    const std::filesystem::path path = folder / AdapterName(adapters.prefix, index);
    std::error_code error;
    std::filesystem::create_directories(path, error);
    RETURN_IF_ERROR(absl::ErrnoToStatus(error.value(), path.string()));
    std::seed_seq seeds{adapters.seed, adapters.seed >> 32, static_cast<uint64_t>(index)};
    std::mt19937_64 random(seeds);
    RETURN_IF_ERROR(WriteFile(path / "adapter_model.safetensors", [&](std::ostream& file) {
      file << header;
      for (const Tensor& tensor : tensors) format->write(tensor, random, file);
    }));
    // Last, so that a server never takes a half-written folder for an adapter.
    return WriteFile(path / "adapter_config.json", [&](std::ostream& file) { file << config; });
  };
  std::atomic<int> next = 0;
  std::vector<std::future<absl::Status>> writers(std::max(1u, std::thread::hardware_concurrency()));
  for (std::future<absl::Status>& writer : writers) {
    writer = std::async(std::launch::async, [&] {
      for (int index = next++; index < adapters.count; index = next++)
        RETURN_IF_ERROR(write(index));
      return absl::OkStatus();
    });
  }
  absl::Status status;
  for (std::future<absl::Status>& writer : writers) status.Update(writer.get());
  return status;
}

}  // namespace loraplex
