#include "backends/layers/vocabulary.h"

#include <algorithm>

#include "backends/checkpoint/module_names.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

// Bounds the logits' memory when a whole prompt is scored.
constexpr int64_t kMaxLogitsRows = 96;

}  // namespace

absl::StatusOr<Embedding> Embedding::Load(Loader& loader, Group& group, const VocabularySpec& spec,
                                          int64_t hidden) {
  Embedding embedding;
  embedding.group_ = &group;
  embedding.scale_ = spec.embedding_scale;
  embedding.slice_ = {kEmbeddingModule, spec.tokens, hidden,
                      Split(spec.tokens, group.rank(), group.size()), Range{0, hidden}};
  ASSIGN_OR_RETURN(embedding.table_, Projection::Load(loader, {embedding.slice_}));
  return embedding;
}

absl::Status Embedding::Forward(const Pass& pass, const at::Tensor& tokens,
                                const at::Tensor& out) const {
  table_.Embed(pass, tokens, slice_.rows.begin, scale_, out);
  return group_->AllReduce(out);
}

absl::StatusOr<Head> Head::Load(Loader& loader, const Embedding& embedding,
                                const VocabularySpec& spec) {
  bool tied = spec.tied;
  // Some tied checkpoints store the head too. As in transformers, one that differs is used.
  if (tied && loader.checkpoint.StoredType(kHeadModule)) {
    MatrixSlice slice = embedding.slice_;
    slice.module = kHeadModule;
    ASSIGN_OR_RETURN(const at::Tensor stored,
                     loader.checkpoint.ReadMatrix(slice, loader.kernels.dtype()));
    tied = stored.equal(embedding.table_.weight().Unpack(0));
  }
  Head head;
  head.tokens_ = spec.tokens;
  head.scale_ = spec.logits_scale;
  ASSIGN_OR_RETURN(head.logits_,
                   ColumnLinear::Load(loader, *embedding.group_,
                                      {.parts = {{kHeadModule, spec.tokens}},
                                       .inputs = embedding.slice_.inputs,
                                       .gather = true,
                                       .tied_to = tied ? &embedding.table_ : nullptr}));
  return head;
}

absl::StatusOr<std::vector<HeadResult>> Head::Forward(const Pass& pass, const StepPlan& plan,
                                                      const at::Tensor& x) const {
  std::vector<HeadResult> results;
  for (int64_t first = 0; first < x.size(0); first += kMaxLogitsRows) {
    const int64_t count = std::min(kMaxLogitsRows, x.size(0) - first);
    const Scratch::Scope scope(pass.scratch);
    const at::Tensor logits = pass.scratch.Take({count, tokens_}, at::kFloat);
    RETURN_IF_ERROR(logits_.Forward(pass.Narrow(first, count), x.narrow(0, first, count),
                                    {.scale = scale_}, logits));
    std::ranges::move(pass.kernels.Sample(logits, std::span(plan.head_rows).subspan(first, count),
                                          plan.positions),
                      std::back_inserter(results));
  }
  return results;
}

}  // namespace loraplex
