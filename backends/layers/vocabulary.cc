#include "backends/layers/vocabulary.h"

#include <algorithm>
#include <functional>

#include "backends/layers/row_patch.h"
#include "backends/models/module_names.h"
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
  loader.sites.AllowPatches(kEmbeddingModule);
  return embedding;
}

absl::Status Embedding::Forward(const Pass& pass, const at::Tensor& tokens,
                                const at::Tensor& out) const {
  table_.Embed(pass, tokens, slice_.rows.begin, scale_, out);
  RETURN_IF_ERROR(group_->AllReduce(out));
  PatchEmbeddings(pass, tokens, scale_, out);
  return absl::OkStatus();
}

absl::StatusOr<Head> Head::Load(Loader& loader, const Embedding& embedding,
                                const VocabularySpec& spec) {
  bool tied = spec.tied;
  // Some tied checkpoints store the head too. As in transformers, one that differs is used.
  if (tied && loader.checkpoint.StoredType(kHeadModule)) {
    const MatrixSlice& slice = embedding.slice_;
    const auto whole = [&](const char* module) {
      return loader.checkpoint.ReadMatrix(
          {module, slice.outputs, slice.inputs, {0, slice.outputs}, slice.columns},
          loader.kernels.dtype());
    };
    ASSIGN_OR_RETURN(const Matrix stored, whole(kHeadModule));
    ASSIGN_OR_RETURN(const Matrix table, whole(kEmbeddingModule));
    tied = !stored.quantized() && !table.quantized() && stored.values.equal(table.values);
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
  loader.sites.AllowPatches(kHeadModule);
  if (tied) loader.sites.TieHead();
  return head;
}

absl::Status Head::Forward(const Pass& pass, const at::Tensor& x, LogitsSink sink) const {
  int64_t most_tokens = tokens_;
  for (const Adapter* adapter : pass.adapters)
    most_tokens = std::max(most_tokens, adapter->tokens());
  for (int64_t first = 0; first < x.size(0); first += kMaxLogitsRows) {
    const Range rows{first, std::min(first + kMaxLogitsRows, x.size(0))};
    const Scratch::Scope scope(pass.scratch);
    const Pass chunk = pass.Narrow(rows);
    const at::Tensor logits = pass.scratch.Take({rows.size(), most_tokens}, at::kFloat);
    RETURN_IF_ERROR(Logits(chunk, Rows(x, rows), logits));
    // Each row is sampled over its own adapter's vocabulary.
    chunk.ForEachVariant(rows.size(), tokens_, std::mem_fn(&Adapter::tokens),
                         [&](Range run, int64_t tokens) {
                           sink(first + run.begin, Columns(Rows(logits, run), {0, tokens}));
                         });
  }
  return absl::OkStatus();
}

absl::Status Head::Logits(const Pass& pass, const at::Tensor& x, const at::Tensor& out) const {
  RETURN_IF_ERROR(logits_.Forward(pass, {x}, {.scale = scale_}, Columns(out, {0, tokens_})));
  PatchOutputs(pass, kHeadModule, x, {.scale = scale_}, out);
  return absl::OkStatus();
}

}  // namespace loraplex
