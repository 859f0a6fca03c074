#ifndef LORAPLEX_BACKENDS_LAYERS_QUERY_KEY_NORMS_H_
#define LORAPLEX_BACKENDS_LAYERS_QUERY_KEY_NORMS_H_

#include <vector>

#include "backends/collectives/group.h"
#include "backends/layers/rms_norm.h"

namespace loraplex {

// QueryKeyNorms normalizes a rank's queries and keys before their rotation. A norm that is one head
// wide needs no other rank. For one that spans all heads, the ranks exchange their sums of squares.
class QueryKeyNorms {
 public:
  // A HeadShare is what a rank holds of the queries' or the keys' columns.
  struct HeadShare {
    Range held;
    // These are the ones that no earlier rank holds too, so that each column is counted once.
    Range counted;
  };

  // `spec` must have the norms, and `group` must outlive the layer. One that reads another layer's
  // KV has only queries.
  static absl::StatusOr<QueryKeyNorms> Load(Loader& loader, Group& group, const AttentionSpec& spec,
                                            HeadShare queries, HeadShare keys);

  // Normalizes the queries and keys that lead each row of `qkv`, in place.
  absl::Status Forward(const Pass& pass, const at::Tensor& qkv) const;

 private:
  struct Part {
    RmsNorm norm;
    HeadShare share;
    // This is where its columns start in a rank's row.
    int64_t first_column = 0;
    bool spans_ranks = false;

    at::Tensor In(const at::Tensor& qkv, Range columns) const {
      return qkv.narrow(1, first_column + columns.begin - share.held.begin, columns.size());
    }
  };

  Group* group_ = nullptr;
  std::vector<Part> parts_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_QUERY_KEY_NORMS_H_
