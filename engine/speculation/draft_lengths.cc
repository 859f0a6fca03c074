#include "engine/speculation/draft_lengths.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace loraplex {
namespace {

// A Growth follows a draft as it gets longer.
struct Growth {
  // Returns what one more token would add to the aim.
  double Gain() const { return bid->share * std::log1p(reach / expected_tokens); }

  // Adds that token. `odds` are those of the one after it.
  void Extend(double odds) {
    expected_tokens += reach;
    reach *= odds;
  }

  const Bid* bid = nullptr;
  // This is the chance that one more token would be accepted, with all before it.
  double reach = 0;
  double expected_tokens = 1;
  // This is Gain(), where a heap needs it.
  double gain = 0;
};

}  // namespace

bool CouldPay(const Prices& prices, int32_t decodes) { return prices.TimeWith(decodes) < 2; }

// Each further token of a draft gains less, so the best row is always some draft's next.
bool MakeDrafts(std::span<const Bid> bids, const Prices& prices, int32_t spare_rows) {
  std::vector<Growth> heap;
  for (const Bid& bid : bids) {
    Growth growth{&bid, bid.guesser->BeginDraft()};
    if (growth.reach == 0 || bid.most_tokens == 0) continue;
    growth.gain = growth.Gain();
    heap.push_back(growth);
  }
  std::ranges::make_heap(heap, {}, &Growth::gain);

  int32_t rows = 0;
  double gain = 0;
  for (; rows < spare_rows && !heap.empty(); ++rows) {
    const double time = 1 + prices.any_draft + prices.row * rows;
    if (heap.front().gain < std::log1p(prices.row / time)) break;
    std::ranges::pop_heap(heap, {}, &Growth::gain);
    Growth& growth = heap.back();
    Guesser& guesser = *growth.bid->guesser;
    gain += growth.gain;
    growth.Extend(guesser.ExtendDraft());
    if (growth.reach == 0 || std::ssize(guesser.draft()) == growth.bid->most_tokens) {
      heap.pop_back();
      continue;
    }
    growth.gain = growth.Gain();
    std::ranges::push_heap(heap, {}, &Growth::gain);
  }
  if (gain > std::log(prices.TimeWith(rows))) return true;
  for (const Bid& bid : bids) bid.guesser->BeginDraft();
  return false;
}

int32_t ChooseModelSteps(std::span<Bid> bids, const Prices& prices, int32_t spare_rows) {
  std::vector<Growth> growths;
  double gain = 0;
  for (Bid& bid : bids) {
    const double free_odds = bid.guesser->BeginDraft();
    bid.may_use_model &= bid.most_tokens > 0 && bid.guesser->model_odds() > free_odds;
    if (!bid.may_use_model) continue;
    growths.push_back({&bid, bid.guesser->model_odds()});
    // The model must do better than the guess that it displaces.
    gain -= std::max(Growth{&bid, free_odds}.Gain() - prices.row, 0.0);
  }

  int32_t best_steps = 0;
  double best_profit = 0;
  int32_t rows = 0;
  for (int32_t steps = 1; !growths.empty() && rows < spare_rows; ++steps) {
    for (Growth& growth : growths) {
      if (rows == spare_rows) break;
      ++rows;
      gain += growth.Gain();
      growth.Extend(growth.bid->guesser->model_odds());
    }
    const double profit = gain - std::log(prices.TimeWith(rows) + prices.model_step * steps);
    if (profit > best_profit) {
      best_profit = profit;
      best_steps = steps;
    }
    std::erase_if(growths, [&](const Growth& growth) { return growth.bid->most_tokens == steps; });
  }
  return best_steps;
}

}  // namespace loraplex
