#ifndef LORAPLEX_BACKENDS_ADAPTERS_ADAPTER_H_
#define LORAPLEX_BACKENDS_ADAPTERS_ADAPTER_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backends/kernels/kernels.h"

namespace loraplex {

// A RowPatch holds the rows in which an adapter's embedding, head or router differs from the
// base's, or extends it. It is whole on every rank.
struct RowPatch {
  at::Tensor rows;  // int64, ascending, on the device.
  std::unique_ptr<Weight> weight;
  // This is the module's LoRA, for these rows.
  LoraRecord record;
};

// A LabelHead is a classifier's own last layer. It is whole on every rank.
struct LabelHead {
  int64_t labels() const { return weight->shape().part_outputs[0]; }

  std::unique_ptr<Weight> weight;
  // This is float32, or undefined.
  at::Tensor bias;
};

// An Adapter is one rank's share of an adapter, packed for its kernels. It never changes.
class Adapter {
 public:
  struct Share {
    const Adapter* adapter = nullptr;
    float weight = 1;
  };
  // Returns the weighted sum of mixable adapters, which must outlive it. It copies none of their
  // weights, and has no records of its own.
  static Adapter Mix(std::span<const Share> shares);
  bool is_mix() const { return !shares_.empty(); }
  // Returns a mix's record for one matrix of a site, and adds those that it leads to to `chained`.
  LoraRecord MixedRecord(int site, int64_t matrix, std::deque<LoraRecord>& chained) const;
  // Returns a mix as an adapter with a record for every matrix, for a device that routes by itself.
  Adapter WithAllRecords() const;

  // A Mover says how the parts of a loaded adapter get to other memory.
  struct Mover {
    // This moves the allocation that the records point into, and may return it as it is.
    std::function<at::Tensor(const at::Tensor&)> storage;
    std::function<at::Tensor(const at::Tensor&)> tensor;
    std::function<std::unique_ptr<Weight>(const Weight&)> weight;
  };
  Adapter Copy(const Mover& mover) const;

  // Returns the records of all sites, in order.
  std::span<const LoraRecord> records() const { return records_; }
  // Returns a record for each matrix of the site's weight, or null if the adapter changes none of
  // them.
  const LoraRecord* records(int site) const {
    return first_record_[site] == first_record_[site + 1] ? nullptr
                                                          : &records_[first_record_[site]];
  }
  // These are null where the adapter keeps the base's. A vector is whole and float32, and belongs
  // to a norm or to a module of that role. That of a matrix that is held transposed is DoRA's gain
  // for each of its rows, which the layer must apply to the transpose's inputs.
  const RowPatch* patch(std::string_view module) const;
  const at::Tensor* vector(std::string_view module) const;
  // Returns null unless the adapter is a classifier.
  const LabelHead* label_head() const { return label_head_.weight ? &label_head_ : nullptr; }
  bool only_records() const { return patches_.empty() && vectors_.empty(); }
  // Returns the size of its vocabulary.
  int64_t tokens() const { return tokens_; }

  int64_t bytes() const;

 private:
  friend class AdapterBinder;

  Adapter() = default;

  at::Tensor storage_;
  std::vector<LoraRecord> records_;
  // For each site, and then for the end.
  std::vector<int32_t> first_record_;
  std::vector<Share> shares_;
  // The records that those of WithAllRecords lead to.
  std::deque<LoraRecord> chained_;
  std::map<std::string, RowPatch, std::less<>> patches_;
  std::map<std::string, at::Tensor, std::less<>> vectors_;
  LabelHead label_head_;
  int64_t tokens_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_ADAPTERS_ADAPTER_H_
