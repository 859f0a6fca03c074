#include "backends/adapters/adapter.h"

#include <algorithm>
#include <ranges>

namespace loraplex {

Adapter Adapter::Mix(std::span<const Share> shares) {
  Adapter mix;
  mix.tokens_ = shares[0].adapter->tokens_;
  mix.shares_.assign(shares.begin(), shares.end());
  return mix;
}

LoraRecord Adapter::MixedRecord(int site, int64_t matrix, std::deque<LoraRecord>& chained) const {
  LoraRecord head;
  // Each goes in front of those after it.
  for (const auto& [adapter, weight] : shares_ | std::views::reverse) {
    const LoraRecord* const records = adapter->records(site);
    if (records == nullptr || records[matrix].rank == 0) continue;
    const LoraRecord* const next = head.rank > 0 ? &chained.emplace_back(head) : nullptr;
    head = records[matrix];
    head.strength = weight;
    head.next = next;
  }
  return head;
}

Adapter Adapter::WithAllRecords() const {
  Adapter whole;
  whole.tokens_ = tokens_;
  whole.first_record_.push_back(0);
  for (int site = 0; site + 1 < std::ssize(shares_[0].adapter->first_record_); ++site) {
    int32_t matrices = 0;
    for (const Share& share : shares_) {
      const std::vector<int32_t>& first = share.adapter->first_record_;
      matrices = std::max(matrices, first[site + 1] - first[site]);
    }
    for (int32_t matrix = 0; matrix < matrices; ++matrix) {
      whole.records_.push_back(MixedRecord(site, matrix, whole.chained_));
    }
    whole.first_record_.push_back(static_cast<int32_t>(whole.records_.size()));
  }
  return whole;
}

Adapter Adapter::Copy(const Mover& mover) const {
  Adapter copy;
  copy.storage_ = mover.storage(storage_);
  const auto relocated = [&](LoraRecord record) {
    const auto relocate = [&]<typename T>(const T*& pointer) {
      if (pointer == nullptr) return;
      const ptrdiff_t offset = reinterpret_cast<const std::byte*>(pointer) -
                               static_cast<const std::byte*>(storage_.const_data_ptr());
      pointer = reinterpret_cast<const T*>(
          static_cast<const std::byte*>(copy.storage_.const_data_ptr()) + offset);
    };
    relocate(record.a);
    relocate(record.b);
    relocate(record.gain);
    relocate(record.offset);
    return record;
  };
  copy.records_.resize(records_.size());
  std::ranges::transform(records_, copy.records_.begin(), relocated);
  copy.first_record_ = first_record_;
  for (const auto& [module, patch] : patches_) {
    copy.patches_[module] = {mover.tensor(patch.rows), mover.weight(*patch.weight),
                             relocated(patch.record)};
  }
  for (const auto& [module, weight] : vectors_) copy.vectors_[module] = mover.tensor(weight);
  if (label_head_.weight) copy.label_head_.weight = mover.weight(*label_head_.weight);
  if (label_head_.bias.defined()) copy.label_head_.bias = mover.tensor(label_head_.bias);
  copy.tokens_ = tokens_;
  return copy;
}

const RowPatch* Adapter::patch(std::string_view module) const {
  const auto found = patches_.find(module);
  return found == patches_.end() ? nullptr : &found->second;
}

const at::Tensor* Adapter::vector(std::string_view module) const {
  const auto found = vectors_.find(module);
  return found == vectors_.end() ? nullptr : &found->second;
}

int64_t Adapter::bytes() const {
  size_t total = storage_.nbytes() + records_.size() * sizeof(LoraRecord);
  for (const auto& [module, patch] : patches_) total += patch.rows.nbytes() + patch.weight->bytes();
  for (const auto& [module, weight] : vectors_) total += weight.nbytes();
  if (label_head_.weight) total += label_head_.weight->bytes();
  if (label_head_.bias.defined()) total += label_head_.bias.nbytes();
  return static_cast<int64_t>(total);
}

}  // namespace loraplex
