#include "backends/kernels/cuda/rowwise.h"

#include <cmath>
#include <functional>
#include <numeric>
#include <set>
#include <string>
#include <utility>

#include "backends/kernels/cuda/sampling.h"
#include "backends/kernels/cuda/testing/harness.h"
#include "backends/kernels/records.h"

namespace loraplex::cuda::testing {
namespace {

// From the largest down, and the lowest index first among equals.
std::vector<int> Ranked(const float* values, int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int i) { return values[i]; });
  return order;
}

double LogTotal(const float* logits, int count) {
  double total = 0;
  for (int i = 0; i < count; ++i) total += std::exp(double{logits[i]});
  return std::log(total);
}

const Case kNorm("RmsNormOfEachRunInPlace", [] {
  for (const DType type : kFloatTypes) {
    for (const int width : {37, 128, 4500}) {
      const Table x = Table(3, 2 * width, type, Table::Layout::kAligned).Randomize();
      const RowNorm norm{NormalFloats(width), 0.25, x.rows()};
      const std::vector<double> expected = Normalized(x.Values(), width, norm);
      Run(RmsNorm({3, 2, width, x.rows(), norm}, ThreadStream()));
      x.ExpectClose(expected, type);
    }
  }
});

const Case kShares("SharesOfARowAreNormalizedAsTheWhole", [] {
  constexpr int kRows = 3, kRanks = 3, kEdges[] = {0, 37, 37, 2300}, kWidth = kEdges[kRanks];
  for (const DType type : kFloatTypes) {
    const Table x = Table(kRows, kWidth, type, Table::Layout::kAligned).Randomize();
    const float* const weight = NormalFloats(kWidth);
    const std::vector<double> expected = Normalized(x.Values(), kWidth, {weight, 0.25});
    auto* const squares = Poisoned<float>(kRows * kRanks);
    const auto share = [&](int rank) {
      Rows rows = x.rows();
      rows.data = static_cast<std::byte*>(rows.data) + kEdges[rank] * ElementBytes(type);
      return rows;
    };
    for (int rank = 0; rank < kRanks; ++rank) {
      Run(SumSquares({kRows, kEdges[rank + 1] - kEdges[rank], share(rank), squares + rank, kRanks},
                     ThreadStream()));
    }
    for (int rank = 0; rank < kRanks; ++rank) {
      Run(RmsNormOfShare({.rows = kRows,
                          .width = kEdges[rank + 1] - kEdges[rank],
                          .whole_width = kWidth,
                          .x = share(rank),
                          .squares = squares,
                          .ranks = kRanks,
                          .rank_stride = 1,
                          .row_stride = kRanks,
                          .norm = {weight + kEdges[rank], 0.25, share(rank)}},
                         ThreadStream()));
    }
    x.ExpectClose(expected, type);
  }
});

const Case kSoftCap("SoftCapIsExactAtEverySizeAndKeepsFailures", [] {
  constexpr int kRows = 2, kWidth = 1100;
  constexpr float kCap = 30, kEdgeCases[] = {0, 3e38f, -3e38f, NAN, INFINITY, -INFINITY};
  for (const Table::Layout layout : {Table::Layout::kAligned, Table::Layout::kOdd}) {
    Table logits = Table(kRows, kWidth, DType::kFloat32, layout).Randomize(kCap);
    for (int i = 0; i < kWidth; ++i) {
      logits.Set(1, i,
                 i < std::ssize(kEdgeCases) ? kEdgeCases[i] : Normal() * std::exp(Normal(15)));
    }
    const std::vector<double> before = logits.Values();
    Run(SoftCap({kRows, kWidth, logits.rows(), kCap}, ThreadStream()));
    const std::vector<double> after = logits.Values();
    for (size_t i = 0; i < before.size(); ++i) {
      const double expected = kCap * std::tanh(before[i] / kCap);
      Check(std::isfinite(before[i]) ? std::abs(after[i] - expected) <= 1e-6 * std::abs(expected)
                                     : std::isnan(after[i]),
            std::to_string(before[i]) + " became " + std::to_string(after[i]));
    }
  }
});

const Case kGate("GateMultipliesInPlace", [] {
  constexpr int kRows = 2, kWidth = 1031;
  for (const DType type : kFloatTypes) {
    for (const Activation activation :
         {Activation::kSigmoid, Activation::kSwiGlu, Activation::kGeGlu}) {
      const Table gates = Table(kRows, kWidth, type, Table::Layout::kOdd).Randomize(2);
      const Table x = Table(kRows, kWidth, type, Table::Layout::kAligned).Randomize();
      std::vector<double> expected = x.Values();
      for (int i = 0; i < kRows * kWidth; ++i) {
        const double gate = gates.At(i / kWidth, i % kWidth);
        expected[i] *= activation == Activation::kSigmoid  ? Sigmoid(gate)
                       : activation == Activation::kSwiGlu ? gate * Sigmoid(gate)
                                                           : Gelu(gate);
      }
      Run(Gate({kRows, kWidth, gates.rows(), activation, x.rows()}, ThreadStream()));
      x.ExpectClose(expected, type);
    }
  }
});

// Returns the experts that a row picks, with their weights.
std::vector<std::pair<int, double>> RoutePlainly(const RouteArgs& args, const float* logits) {
  const RouteRule& rule = args.rule;
  const int size = args.num_experts / rule.groups;
  const double log_total = LogTotal(logits, args.num_experts);
  std::vector<double> scores(args.num_experts);
  std::vector<float> choices(args.num_experts), sums(rule.groups);
  for (int i = 0; i < args.num_experts; ++i) {
    scores[i] = rule.sigmoid ? Sigmoid(logits[i]) : std::exp(logits[i] - log_total);
    choices[i] = scores[i] + (args.choice_bias != nullptr ? args.choice_bias[i] : 0);
  }
  for (int group = 0; group < rule.groups; ++group) {
    const float* const own = &choices[group * size];
    const std::vector<int> order = Ranked(own, size);
    sums[group] = own[order[0]] + own[order[1]];
  }
  const std::vector<int> groups = Ranked(sums.data(), rule.groups);
  for (int i = rule.top_groups; i < rule.groups; ++i)
    std::fill_n(&choices[groups[i] * size], size, -INFINITY);
  std::vector<int> order = Ranked(choices.data(), args.num_experts);
  order.resize(args.top_k);
  double total = 0;
  for (const int expert : order) total += scores[expert];
  std::vector<std::pair<int, double>> picks;
  picks.reserve(order.size());
  for (const int expert : order) {
    picks.emplace_back(expert, scores[expert] / (rule.renormalize ? total : 1) * rule.scale *
                                   (args.scales != nullptr ? args.scales[expert] : 1));
  }
  return picks;
}

void CheckRoute(int experts, int top_k, const RouteRule& rule, bool with_vectors) {
  Describe(std::to_string(experts) + " experts in " + std::to_string(rule.groups) + " groups");
  // The last two rows have NaN of both signs, in some places and in all.
  constexpr int kSoundRows = 4, kRows = kSoundRows + 2;
  float* const logits = NormalFloats(kRows * experts, 2);
  for (int i = kSoundRows * experts; i < kRows * experts; ++i) {
    if (i % 5 == 0 || i >= (kRows - 1) * experts) logits[i] = i % 2 == 0 ? NAN : -NAN;
  }
  // Some choices are negative, and must still beat the experts of other groups.
  float* const bias = NormalFloats(experts, 0.3);
  for (int i = 0; i < experts; ++i) bias[i] -= 1;
  const RouteArgs args{kRows,
                       experts,
                       top_k,
                       rule,
                       logits,
                       experts,
                       Poisoned<int32_t>(kRows * top_k),
                       top_k,
                       Poisoned<float>(kRows * top_k),
                       top_k,
                       with_vectors && rule.sigmoid ? bias : nullptr,
                       with_vectors ? NormalFloats(experts) : nullptr};
  Run(Route(args, ThreadStream()));
  for (int row = 0; row < kRows; ++row) {
    const std::set<int> ids(args.experts + row * top_k, args.experts + (row + 1) * top_k);
    Check(std::ssize(ids) == top_k && *ids.begin() >= 0 && *ids.rbegin() < experts,
          "the ids are not valid and distinct");
    if (row >= kSoundRows) continue;
    int place = row * top_k;
    for (const auto& [expert, weight] : RoutePlainly(args, logits + row * experts)) {
      Check(args.experts[place] == expert, "the wrong expert");
      Check(std::abs(args.weights[place++] - weight) <= 1e-5 * std::abs(weight),
            "the wrong weight");
    }
  }
}

const Case kRouteRules("RouteWithSigmoidsGroupsAndScales", [] {
  for (const bool renormalize : {false, true}) {
    for (const bool with_vectors : {false, true}) {
      CheckRoute(512, 10, {.renormalize = renormalize}, with_vectors);
      CheckRoute(70, 40, {.renormalize = renormalize, .scale = 16}, with_vectors);
      CheckRoute(384, 8, {true, 1, 1, renormalize, 2.8f}, with_vectors);
      CheckRoute(256, 8, {true, 8, 4, renormalize, 2.5f}, with_vectors);
      // There are more groups than lanes, and the picked ones hold just enough experts.
      CheckRoute(80, 6, {true, 40, 3, renormalize, 1}, with_vectors);
    }
  }
});

const Case kRouteRefusals("RouteRefusesWhatItCannotRank", [] {
  for (const RouteArgs& args : {RouteArgs{1, kMaxRankedExperts + 1, 2, {.sigmoid = true}},
                                {1, 8, 2, {false, 2, 1}},
                                {1, 8, 2, {true, 3, 2}},
                                {1, 8, 3, {true, 4, 1}}}) {
    Check(!Route(args, ThreadStream()).ok(), "the launch went ahead");
  }
});

const Case kRoute("RouteBreaksTiesAndSurvivesNan", [] {
  constexpr int kRows = 4, kExperts = 70;
  for (const int top_k : {3, 40}) {
    float* const logits = NormalFloats(kRows * kExperts, 2);
    logits[5] = logits[69] = 9;
    std::fill_n(logits + (kRows - 1) * kExperts, kExperts, NAN);
    for (const bool renormalize : {false, true}) {
      auto* const experts = Poisoned<int32_t>(kRows * top_k);
      auto* const weights = Poisoned<float>(kRows * top_k);
      Run(Route({kRows,
                 kExperts,
                 top_k,
                 {.renormalize = renormalize},
                 logits,
                 kExperts,
                 experts,
                 top_k,
                 weights,
                 top_k},
                ThreadStream()));
      for (int i = 0; i < top_k; ++i) {
        Check(experts[(kRows - 1) * top_k + i] == i, "NaN logits gave a bad expert");
      }
      for (int row = 0; row < kRows - 1; ++row) {
        const float* const own = logits + row * kExperts;
        const std::vector<int> order = Ranked(own, kExperts);
        double total = 0;
        for (int i = 0; i < (renormalize ? top_k : kExperts); ++i) total += std::exp(own[order[i]]);
        for (int i = 0; i < top_k; ++i) {
          Check(experts[row * top_k + i] == order[i], "the wrong expert");
          Check(std::abs(weights[row * top_k + i] - std::exp(own[order[i]]) / total) < 1e-6,
                "the wrong weight");
        }
      }
    }
  }
});

const Case kSum("SumPairsIntoAndOnto", [] {
  constexpr int kTokens = 3, kSlots = 5, kWidth = 1031;
  for (const DType type : kFloatTypes) {
    const Table pairs = Table(kTokens * kSlots, kWidth, type, Table::Layout::kAligned).Randomize();
    const Table out(kTokens, kWidth, type, Table::Layout::kOdd);
    std::vector<double> expected(size_t{kTokens} * kWidth);
    for (const bool accumulate : {false, true}) {
      for (int i = 0; i < kTokens * kSlots * kWidth; ++i) {
        expected[i / kWidth / kSlots * kWidth + i % kWidth] += pairs.At(i / kWidth, i % kWidth);
      }
      Run(SumPairs({kTokens, kSlots, kWidth, pairs.rows(), accumulate, out.rows()},
                   ThreadStream()));
      out.ExpectClose(expected, type);
    }
  }
});

// Row i is at position i. All read the same logits if `stride` is 0.
SampleArgs RunSample(const float* logits, int vocabulary, int stride, std::vector<HeadRow> rows,
                     const std::vector<TokenTally>& tallies = {}, int own_token = 0,
                     const std::vector<uint32_t>& masks = {}, int mask_words = 0) {
  constexpr int kMostTop = 5;
  const int count = std::ssize(rows);
  std::vector<int32_t> positions(count);
  for (int i = 0; i < count; ++i) rows[i].row = positions[i] = i;
  const SampleArgs args{count,
                        vocabulary,
                        logits,
                        stride,
                        Upload(rows),
                        Upload(positions),
                        Upload(std::vector<int32_t>(count, own_token)),
                        Upload(tallies),
                        Poisoned<float>(count * vocabulary),
                        Poisoned<int32_t>(count),
                        Poisoned<RowScore>(count),
                        Poisoned<TokenLogprob>(count * kMostTop),
                        kMostTop,
                        Upload(masks),
                        mask_words};
  Run(Sample(args, ThreadStream()));
  return args;
}

const Case kGreedy("GreedyLogprobsAndBrokenRows", [] {
  for (const int size : {3, 35000}) {
    float* const logits = NormalFloats(4 * size, 3);
    // In the large vocabulary, one thread has all three.
    for (const int token : {2, 2 + 1024, 2 + 33 * 1024}) logits[token < size ? token : 1] = 20;
    logits[3 * size - 1] = NAN;
    logits[3 * size] = -INFINITY;
    const SampleArgs out =
        RunSample(logits, size, size, {{.top_logprobs = 5}, {.token = 1, .logprob = true}, {}, {}});
    const std::vector<int> order = Ranked(logits, size);
    const double log_total = LogTotal(logits, size);
    Check(out.tokens[0] == order[0] && out.tokens[1] == 1, "the wrong token");
    for (int i = 0; i < std::min(5, size); ++i) {
      Check(out.top[i].token == order[i] &&
                std::abs(out.top[i].logprob - (logits[order[i]] - log_total)) < 1e-5,
            "a wrong top log-probability");
    }
    const double scored = logits[size + 1] - LogTotal(logits + size, size);
    Check(std::abs(out.scores[1].logprob - scored) < 1e-5, "the wrong log-probability");
    for (int row = 0; row < 4; ++row) {
      Check(out.scores[row].finite == (row < 2), "wrongly finite or not");
      Check(out.tokens[row] >= 0 && out.tokens[row] < size, "a token outside the vocabulary");
    }
  }
});

// Whether `token` is where the filtered mass passes the draw, give or take rounding.
bool IsDrawn(int token, const float* logits, int size, const SamplingParams& params, int position) {
  const std::vector<int> order = Ranked(logits, size);
  std::vector<double> weights(size);
  for (int i = 0; i < size; ++i) {
    weights[i] = std::exp((double{logits[i]} - logits[order[0]]) / params.temperature);
  }
  const auto drop_below = [&](double least) {
    for (double& weight : weights) weight = weight >= least ? weight : 0;
    return std::accumulate(weights.begin(), weights.end(), 0.0);
  };
  double left = params.top_p * drop_below(params.top_k > 0 ? weights[order[params.top_k - 1]] : 0);
  if (params.top_p < 1) {
    drop_below(
        weights[*std::ranges::find_if(order, [&](int i) { return (left -= weights[i]) <= 0; })]);
  }
  const double total = drop_below(params.min_p), slack = 1e-6 * total;
  const double past = UniformDraw(params.seed, position) * total -
                      std::accumulate(weights.begin(), weights.begin() + token, 0.0);
  return weights[token] > 0 && past >= -slack && past < weights[token] + slack;
}

const Case kDraw("DrawsInvertTheFilteredDistribution", [] {
  for (const int size : {70, 9001}) {
    float* const logits = NormalFloats(size, 2);
    // Filters keep all that tie with the last.
    if (size == 70)
      std::transform(logits, logits + size, logits, [](float x) { return std::round(x); });
    std::vector<HeadRow> rows;
    for (uint64_t seed = 0; seed < 4; ++seed) {
      for (const SamplingParams& params : std::vector<SamplingParams>{{1.5, 0, 1, 0, seed},
                                                                      {2, 4, 1, 0, seed},
                                                                      {2, 0, 0.7, 0, seed},
                                                                      {3, 50, 0.5, 0, seed},
                                                                      {1, 0, 1e-9, 0, seed},
                                                                      {1e-3, 60, 1, 0, seed},
                                                                      {2, 0, 1, 0.1, seed}}) {
        rows.push_back({.sampling = params});
      }
    }
    const SampleArgs out = RunSample(logits, size, 0, rows);
    for (int i = 0; i < std::ssize(rows); ++i) {
      Check(out.tokens[i] >= 0 && out.tokens[i] < size &&
                IsDrawn(out.tokens[i], logits, size, rows[i].sampling, i),
            "row " + std::to_string(i) + " of " + std::to_string(size) + " tokens drew wrongly");
    }
  }
});

const Case kShortlist("DrawsOfRowsThatOutgrowTheShortlist", [] {
  constexpr int kSize = 9001;
  float* const logits = NormalFloats(kSize, 2);
  const auto check = [&](const std::vector<SamplingParams>& filters) {
    std::vector<HeadRow> rows;
    for (int turn = 0; turn < 4; ++turn) {
      for (const SamplingParams& params : filters) rows.push_back({.sampling = params});
    }
    const SampleArgs out = RunSample(logits, kSize, 0, rows);
    for (int i = 0; i < std::ssize(rows); ++i) {
      Check(out.tokens[i] >= 0 && out.tokens[i] < kSize &&
                IsDrawn(out.tokens[i], logits, kSize, rows[i].sampling, i),
            "row " + std::to_string(i) + " drew wrongly");
    }
  };
  Describe("filters that keep most tokens");
  check({{9, 0, 0.95}, {9, 1024, 0.9}, {9, 5000, 1}, {9, 0, 1, 0.1}});
  Describe("one thread has the likeliest tokens");
  for (int i = 0; i < 8; ++i) logits[5 + 1024 * i] = 10 + 0.1f * i;
  check({{1, 6, 1}, {1, 0, 0.5}, {1, 20, 0.99, 0.01}});
  Describe("most tokens tie at the k-th place");
  std::transform(logits, logits + kSize, logits, [](float x) { return std::max(x, 6.0f); });
  check({{3, 50, 1}, {3, 0, 0.5}});
});

const Case kTallies("TalliesChangeTheTokenButNotItsLogprob", [] {
  const float* const logits = Upload<float>({4, 3, -1, 2.5});
  const std::vector<TokenTally> tallies = {
      {.token = 0, .in_prompt = 1}, {.token = 0, .outputs = 2}, {.token = 2, .bias = 6}};
  const auto row = [](int tally, bool own, float repetition, float presence, float frequency) {
    return HeadRow{.sampling = {.repetition_penalty = repetition,
                                .presence_penalty = presence,
                                .frequency_penalty = frequency},
                   .logprob = true,
                   .tally_own_token = own,
                   .first_tally = std::max(tally, 0),
                   .num_tallies = tally >= 0};
  };
  const std::vector<HeadRow> rows = {row(0, false, 2, 0, 0),     row(0, false, 1, 2, 2),
                                     row(1, false, 1, 0.5, 0.3), row(1, false, 1, 0, 0.4),
                                     row(1, true, 1, 0, 0.4),    row(-1, true, 1, 1.1, 0),
                                     row(2, false, 2, 9, 9)};
  const std::vector<int> expected = {1, 0, 1, 0, 1, 1, 2};
  const SampleArgs out = RunSample(logits, 4, 0, rows, tallies, /*own_token=*/0);
  for (int i = 0; i < std::ssize(rows); ++i) {
    Check(out.tokens[i] == expected[i], "the wrong token in row " + std::to_string(i));
    Check(std::abs(out.scores[i].logprob - (logits[expected[i]] - LogTotal(logits, 4))) < 1e-5,
          "the wrong log-probability");
  }
});

const Case kMasks("MasksLeaveOnlyTheirTokens", [] {
  constexpr int kSize = 35000, kWords = 1090, kRows = 9;
  float* const logits = NormalFloats(kSize, 3);
  // The likeliest token lies past the masks' last word, and a bias favours one that they lack.
  logits[kSize - 1] = 50;
  std::vector<uint32_t> masks(2 * kWords);
  for (const int token : {7, 1031, 34000}) masks[kWords + token / 32] |= 1U << token % 32;
  logits[7] = logits[34000] = -30;
  logits[1031] = -29;
  std::vector<HeadRow> rows(kRows, {.sampling = {.temperature = 1e9}, .logprob = true, .mask = 1});
  rows[0] = {};
  rows[1] = {.logprob = true, .num_tallies = 1, .mask = 1};
  const SampleArgs out = RunSample(logits, kSize, 0, rows, {{.bias = 100}}, 0, masks, kWords);
  Check(out.tokens[0] == kSize - 1 && out.tokens[1] == 1031, "the wrong greedy token");
  for (int i = 1; i < kRows; ++i) {
    const int token = out.tokens[i];
    Check(token == 7 || token == 1031 || token == 34000, "a masked token was drawn");
    Check(std::abs(out.scores[i].logprob - (logits[token] - LogTotal(logits, kSize))) < 1e-4,
          "the wrong log-probability");
  }
});

const Case kStandIns("StandInsAreResolvedInPlace", [] {
  int32_t* const tokens = Upload<int32_t>({0, StandInToken(1), 9, StandInToken(0)});
  Run(ResolveStandIns({4, tokens, Upload<int32_t>({70, 80}), tokens}, ThreadStream()));
  Check(std::vector(tokens, tokens + 4) == std::vector{0, 80, 9, 70}, "the wrong tokens");
});

}  // namespace
}  // namespace loraplex::cuda::testing
