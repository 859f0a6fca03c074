// How the command line spells the enums of ExecutorOptions. cli/ reads flags with these tables, and
// nodes use them to name an option on which they differ.

#ifndef LORAPLEX_BACKENDS_PARALLEL_OPTION_SPELLINGS_H_
#define LORAPLEX_BACKENDS_PARALLEL_OPTION_SPELLINGS_H_

#include <cstddef>
#include <string_view>

#include "backends/executor_options.h"

namespace loraplex {

template <typename Enum>
struct Spelling {
  std::string_view name;
  Enum value;
};

inline constexpr Spelling<DeviceChoice> kDeviceSpellings[] = {
    {"auto", DeviceChoice::kAuto}, {"cpu", DeviceChoice::kCpu}, {"cuda", DeviceChoice::kCuda}};

inline constexpr Spelling<Backend> kBackendSpellings[] = {{"tuned", Backend::kTuned},
                                                          {"reference", Backend::kReference}};

inline constexpr Spelling<Precision> kDtypeSpellings[] = {{"auto", Precision::kAuto},
                                                          {"float32", Precision::kFloat32},
                                                          {"bfloat16", Precision::kBFloat16},
                                                          {"float16", Precision::kFloat16}};

inline constexpr Spelling<KvPrecision> kKvCacheDtypeSpellings[] = {{"auto", KvPrecision::kAuto},
                                                                   {"fp8", KvPrecision::kFloat8}};

inline constexpr Spelling<Quantization> kQuantizeSpellings[] = {{"", Quantization::kNone},
                                                                {"fp8", Quantization::kFloat8},
                                                                {"w8a8", Quantization::kW8A8},
                                                                {"w8a16", Quantization::kW8A16},
                                                                {"w4a16", Quantization::kW4A16}};

// These are the placements with --expert_parallel. Without it, the placement is kSliced.
inline constexpr Spelling<ExpertPlacement> kExpertDispatchSpellings[] = {
    {"replicated", ExpertPlacement::kWhole}, {"all_to_all", ExpertPlacement::kAllToAll}};

inline constexpr Spelling<ReducePath> kReduceSpellings[] = {
    {"auto", ReducePath::kAuto},
    {"fused", ReducePath::kFused},
    {"shared_memory", ReducePath::kSharedMemory},
    {"c10d", ReducePath::kC10d}};

// Returns the name of `value`. One that the table lacks gets the first, which is the default.
template <typename Enum, size_t kCount>
constexpr std::string_view Spell(const Spelling<Enum> (&spellings)[kCount], Enum value) {
  for (const Spelling<Enum>& spelling : spellings) {
    if (spelling.value == value) return spelling.name;
  }
  return spellings[0].name;
}

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PARALLEL_OPTION_SPELLINGS_H_
