#include "backends/kernels/cuda/sampling.h"

#include "backends/kernels/cuda/draw.h"

namespace loraplex::cuda {
namespace {

LORAPLEX_DEVICE float Clamped(float logit) {
  return fminf(fmaxf(logit, -kMaxTalliedLogit), kMaxTalliedLogit);
}

LORAPLEX_DEVICE float Tallied(float logit, const TokenTally& tally, const SamplingParams& params) {
  logit += tally.bias;
  if (tally.in_prompt + tally.outputs > 0) {
    logit = logit > 0 ? logit / params.repetition_penalty : logit * params.repetition_penalty;
  }
  logit -= static_cast<float>(tally.outputs) * params.frequency_penalty;
  return Clamped(tally.outputs > 0 ? logit - params.presence_penalty : logit);
}

// A block for each row. Thread i has the tokens i, i + kThreads and so on.
struct SampleKernel : Kernel {
  using Args = SampleArgs;
  static constexpr int kThreads = kDrawThreads;

  struct Shared {
    DrawShared draw;
    BlockExchange exchange;
  };

  // The key of this thread's likeliest token, or of all ones if any of its logits is not finite.
  static LORAPLEX_DEVICE uint64_t OwnBest(const float* logits, int size) {
    float largest = -INFINITY;
    int best = -1;
    bool finite = true;
    ForEachLogit<16>(logits, ThreadIndex(), size, kThreads, [&](int token, float logit) {
      finite = finite && fabsf(logit) < INFINITY;
      if (logit <= largest) return;
      largest = logit;
      best = token;
    });
    return !finite ? ~uint64_t{0} : best >= 0 ? RankKey(largest, best) : 0;
  }

  static LORAPLEX_DEVICE void ApplyTallies(const Args& args, const HeadRow& row,
                                           const float* logits, float* out) {
    const int own = row.tally_own_token ? args.step_tokens[row.row] : -1;
    ForEachLogit(logits, ThreadIndex(), args.vocabulary, kThreads, [&](int token, float logit) {
      out[token] = token == own ? Tallied(logit, {.outputs = 1}, row.sampling) : Clamped(logit);
    });
    SyncBlock();
    for (int i = ThreadIndex(); i < row.num_tallies; i += kThreads) {
      TokenTally tally = args.tallies[row.first_tally + i];
      if (tally.token < 0 || tally.token >= args.vocabulary) continue;
      tally.outputs += tally.token == own;
      out[tally.token] = Tallied(logits[tally.token], tally, row.sampling);
    }
    SyncBlock();
  }

  // Writes the logits to `out`, with -infinity for the tokens that the row's mask lacks. Returns
  // the key of this thread's likeliest token. `out` may be `logits`.
  static LORAPLEX_DEVICE uint64_t ApplyMask(const Args& args, const HeadRow& row,
                                            const float* logits, float* out) {
    const uint32_t* const mask = args.masks + int64_t{row.mask} * args.mask_words;
    uint64_t best = 0;
    for (int token = ThreadIndex(); token < args.vocabulary; token += kThreads) {
      const bool allowed =
          token / 32 < args.mask_words && (mask[token / 32] >> token % 32 & 1) != 0;
      const float logit = allowed ? logits[token] : -INFINITY;
      out[token] = logit;
      best = Max(best, RankKey(logit, token));
    }
    SyncBlock();
    return best;
  }

  static LORAPLEX_DEVICE int Pick(const Args& args, const HeadRow& row, const float* logits,
                                  int best, Shared& shared) {
    if (row.token != HeadRow::kSample) return Max(0, Min(row.token, args.vocabulary - 1));
    if (row.num_tallies > 0 || row.tally_own_token) {
      float* const tallied = args.tallied + int64_t{BlockIndex().x} * args.vocabulary;
      ApplyTallies(args, row, logits, tallied);
      logits = tallied;
      best = IndexOfKey(
          ReduceBlock<kThreads>(OwnBest(logits, args.vocabulary), Larger(), shared.exchange));
    }
    if (row.mask != HeadRow::kNoMask) {
      float* const masked = args.tallied + int64_t{BlockIndex().x} * args.vocabulary;
      const uint64_t own = ApplyMask(args, row, logits, masked);
      logits = masked;
      best = IndexOfKey(ReduceBlock<kThreads>(own, Larger(), shared.exchange));
    }
    if (row.sampling.temperature == 0) return best;
    return Draw(logits, args.vocabulary, logits[best], row.sampling, args.positions[row.row],
                shared.draw);
  }

  // Takes the best of the threads' best tokens in turn. The winner's warp finds its next one.
  static LORAPLEX_DEVICE void ListTop(const Args& args, const float* logits, int count,
                                      uint64_t own, float largest, float log_total,
                                      Shared& shared) {
    for (int i = 0; i < count; ++i) {
      const uint64_t best = ReduceBlock<kThreads>(own, Larger(), shared.exchange);
      const int token = IndexOfKey(best), winner = token % kThreads;
      if (winner / kWarp != WarpIndex()) continue;
      uint64_t next = 0;
      ForEachLogit(logits, winner + Lane() * kThreads, args.vocabulary, kWarp * kThreads,
                   [&](int other, float logit) {
                     if (RankKey(logit, other) < best) next = Max(next, RankKey(logit, other));
                   });
      next = ReduceLanes(next, Larger());
      if (winner != ThreadIndex()) continue;
      own = next;
      args.top[int64_t{BlockIndex().x} * args.top_stride + i] = {
          token, logits[token] - largest - log_total};
    }
  }

  static LORAPLEX_DEVICE void Run(const Args& args, Shared& shared) {
    const int index = BlockIndex().x;
    const HeadRow& row = args.head_rows[index];
    const float* const logits = args.logits + index * args.logits_stride;
    const uint64_t own = OwnBest(logits, args.vocabulary);
    const uint64_t best = ReduceBlock<kThreads>(own, Larger(), shared.exchange);
    RowScore score{.finite = best != ~uint64_t{0}};
    const int token = score.finite != 0 ? Pick(args, row, logits, IndexOfKey(best), shared) : 0;
    if (score.finite != 0 && (row.logprob || row.top_logprobs > 0)) {
      const float largest = logits[IndexOfKey(best)];
      float total = 0;
      ForEachLogit(logits, ThreadIndex(), args.vocabulary, kThreads,
                   [&](int, float logit) { total += expf(logit - largest); });
      const float log_total = logf(ReduceBlock<kThreads>(total, Plus(), shared.exchange));
      score.logprob = logits[token] - largest - log_total;
      ListTop(args, logits, Min(row.top_logprobs, Min(args.top_stride, args.vocabulary)), own,
              largest, log_total, shared);
    }
    if (ThreadIndex() > 0) return;
    args.tokens[index] = token;
    args.scores[index] = score;
  }
};

struct ResolveKernel : Kernel {
  using Args = ResolveArgs;
  static constexpr int kThreads = 128;

  static LORAPLEX_DEVICE void Run(const Args& args, Shared&) {
    const int i = BlockIndex().x * kThreads + ThreadIndex();
    if (i >= args.count) return;
    const int32_t token = args.tokens[i];
    args.out[i] = token >= 0 ? token : args.sampled[StandInToken(token)];
  }
};

}  // namespace

LaunchStatus Sample(const SampleArgs& args, Stream stream) {
  if (args.vocabulary < 1 || args.vocabulary > kMaxVocabulary) {
    return {"Sample: the vocabulary must have from 1 to 2^23 tokens"};
  }
  return Launch<SampleKernel>({args.rows}, args, stream);
}

LaunchStatus ResolveStandIns(const ResolveArgs& args, Stream stream) {
  return Launch<ResolveKernel>({Pieces(args.count, ResolveKernel::kThreads)}, args, stream);
}

}  // namespace loraplex::cuda
