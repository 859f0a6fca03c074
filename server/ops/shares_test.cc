// Tests how tenants share queues, places and memory, and their buckets of tokens.

#include <algorithm>
#include <chrono>
#include <future>
#include <list>
#include <memory>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "common/fair_pool.h"
#include "common/fair_queue.h"
#include "common/status_testing.h"
#include "server/ops/memory_budget.h"
#include "server/ops/queue_limit.h"
#include "server/ops/retry_time.h"
#include "server/ops/tenants.h"
#include "server/ops/token_bucket.h"

namespace loraplex {
namespace {

using std::chrono::seconds;

constexpr absl::StatusCode kExhausted = absl::StatusCode::kResourceExhausted;
constexpr int64_t kMiB = 1 << 20;

std::shared_ptr<const Tenant> MakeTenant(const char* name, double weight = 1) {
  return std::make_shared<const Tenant>(Tenant{.name = name, .weight = weight});
}

TEST(FairQueue, BusyTenantsAreServedByWeight) {
  FairQueue<char> queue;
  for (int i = 0; i < 400; ++i) queue.Push("a", 1, 'a');
  for (int i = 0; i < 400; ++i) queue.Push("b", 3, 'b');
  std::string served;
  for (int i = 0; i < 400; ++i) served += queue.Pop();
  EXPECT_NEAR(std::ranges::count(served, 'a'), 100, 1);
}

TEST(FairQueue, ANewcomerWaitsForOneItemOfEachOtherAndHasNoCreditForIdling) {
  std::mt19937 random(17);  // NOLINT(bugprone-random-generator-seed)
  FairQueue<std::string> queue;
  for (int round = 0; round < 200; ++round) {
    for (const char* heavy : {"a", "b", "c"}) {
      for (int i = 5 + random() % 50; i > 0; --i) queue.Push(heavy, 1, heavy);
    }
    for (int i = 3 + random() % 6; i > 0; --i) queue.Pop();
    queue.Push("light", 1, "light");
    int passed = 0;
    while (queue.Pop() != "light") ++passed;
    ASSERT_LE(passed, 3) << "in round " << round;
  }
  for (int i = 0; i < 100; ++i) queue.Push("late", 1, "late");
  int late = 0;
  for (int i = 0; i < 40; ++i) late += queue.Pop() == "late";
  EXPECT_NEAR(late, 10, 1);
}

TEST(FairQueue, ItemsThatLeaveAtOnceCostNoTurns) {
  FairQueue<char> queue;
  for (int i = 0; i < 10; ++i) queue.Push("heavy", 1, 'h');
  for (int i = 0; i < 100; ++i) queue.Erase(queue.Push("light", 1, 'x'));
  queue.Push("light", 1, 'L');
  EXPECT_EQ(queue.Pop(), 'h');
  EXPECT_EQ(queue.Pop(), 'L');
}

TEST(FairQueue, LanesTakeTheirTenantsTurnsAndNoOthers) {
  FairQueue<char> queue;
  for (int i = 0; i < 4; ++i) queue.Push("a", 1, 'h', /*lane_id=*/1);
  for (size_t lane = 2; lane < 5; ++lane) queue.Push("a", 1, 'L', lane);
  for (int i = 0; i < 3; ++i) queue.Push("b", 1, '-');
  std::string served;
  for (int i = 0; i < 10; ++i) served += queue.Pop();
  EXPECT_EQ(served, "h-h-L-LLhh");
}

TEST(FairQueue, LanesThatComeAndGoStarveNoOther) {
  FairQueue<char> queue;
  size_t lane = 0;
  for (int i = 0; i < 100; ++i) queue.Push("", 1, 'h', lane);
  for (int i = 0; i < 3; ++i) queue.Push("", 1, 'L', ++lane);
  int heavy = 0;
  for (int i = 0; i < 100; ++i) {
    if (queue.Pop() == 'h') {
      ++heavy;
    } else {
      queue.Push("", 1, 'L', ++lane);
    }
  }
  EXPECT_GE(heavy, 25);
}

TEST(FairQueue, ItListsWhatItHoldsInTheOrderOfPop) {
  std::mt19937 random(17);  // NOLINT(bugprone-random-generator-seed)
  FairQueue<int64_t> queue;
  std::set<int64_t> held;
  for (int64_t next = 1; next < 2000; ++next) {
    const size_t tenant = random() % 3;
    ASSERT_EQ(queue.Push(std::to_string(tenant), 1.0 + tenant, next, random() % 4), next);
    held.insert(next);
    const int64_t dropped = next - static_cast<int64_t>(random() % 20);
    queue.Erase(dropped);
    held.erase(dropped);
    const auto order = queue.InOrder();
    std::set<int64_t> listed;
    for (const auto& [ticket, item] : order) listed.insert(*item);
    ASSERT_EQ(listed, held);
    for (size_t i = 0; next % 50 == 0 && i < order.size() * 3 / 4; ++i) {
      ASSERT_EQ(queue.Pop(), order[i].first);
      held.erase(order[i].first);
    }
  }
}

TEST(FairPool, ATaskPassesAnotherTenantsBacklog) {
  std::string order;
  std::promise<void> posted;
  const std::future<void> all_posted = posted.get_future();
  {
    FairPool pool(1);
    pool.Post("other", 1, [&] { all_posted.wait(); });
    for (int i = 0; i < 5; ++i) pool.Post("heavy", 1, [&] { order += 'h'; });
    pool.Post("light", 1, [&] { order += 'L'; });
    posted.set_value();
  }
  EXPECT_EQ(order, "hLhhhh");
}

TEST(QueueLimit, OneTenantMayFillItAndShutsNoOtherOut) {
  QueueLimit queue(8, "prompts");
  const auto heavy = MakeTenant("heavy");
  const auto light = MakeTenant("light", 3);
  ASSERT_OK_AND_ASSIGN(auto all, queue.Take(heavy, 8));
  EXPECT_THAT(queue.Take(heavy, 1), FailsWith(kExhausted, "this tenant holds 8 of 8"));
  ASSERT_OK_AND_ASSIGN(auto share, queue.Take(light, 6));
  EXPECT_THAT(queue.Take(light, 1), FailsWith(kExhausted, "this tenant holds 6 of 8"));

  // What the heavy one gives back is not its to take again, until it is down to its own share.
  all.resize(2);
  EXPECT_THAT(queue.Take(heavy, 1), FailsWith(kExhausted, "full"));
  all.resize(1);
  EXPECT_OK(queue.Take(heavy, 1));
  share.clear();
  EXPECT_OK(queue.Take(heavy, 7));
  EXPECT_THAT(queue.Take(heavy, 2, /*own_limit=*/2), FailsWith(kExhausted, "max_queued_prompts"));
  EXPECT_EQ(queue.taken(), 1);
}

TEST(QueueLimit, OneLaneMayFillItAndShutsNoOtherOut) {
  QueueLimit queue(64, "prompts");
  const auto tenant = MakeTenant("only");
  std::vector<QueueLimit::Place> places;
  // Returns how many places the lane gets.
  const auto flood = [&](size_t lane) {
    for (int got = 0;; ++got) {
      auto place = queue.Take(tenant, 1, std::nullopt, lane);
      if (!place.ok()) return got;
      places.push_back(std::move(place->front()));
    }
  };
  EXPECT_EQ(flood(0), 64);
  EXPECT_EQ(flood(1), 32);
  EXPECT_EQ(flood(2), 16);
  EXPECT_EQ(flood(0), 0);
  for (size_t lane = 3; lane < 1000; ++lane) flood(lane);
  EXPECT_EQ(queue.taken(), 127);
  places.clear();
  EXPECT_EQ(flood(1), 64);
}

TEST(QueueLimit, ACallThatCouldNeverFitGetsNoTimeToRetry) {
  QueueLimit queue(8, "prompts");
  const auto wait = [&](int32_t count, std::optional<int32_t> own_limit) {
    const absl::Status status = queue.Take(MakeTenant("a"), count, own_limit).status();
    EXPECT_EQ(status.code(), kExhausted);
    return RetryTimeOf(status, absl::Seconds(1)).value_or("none");
  };
  ASSERT_OK_AND_ASSIGN(const auto held, queue.Take(MakeTenant("a"), 1));
  EXPECT_EQ(wait(8, std::nullopt), "1");
  EXPECT_EQ(wait(9, std::nullopt), "none");
  EXPECT_EQ(wait(2, 2), "1");
  EXPECT_EQ(wait(3, 2), "none");
}

TEST(MemoryBudget, TenantsThatTakeAllTheyCanLeaveRoomForTheNext) {
  MemoryBudget budget(1024 * kMiB);
  std::list<MemoryCharge> calls;
  // Returns what the tenant holds in the end, in MiB.
  const auto flood = [&](const char* name, int64_t mib) {
    int64_t held = 0;
    while (calls.emplace_back(budget, MakeTenant(name)).Add(mib * kMiB).ok()) held += mib;
    return held;
  };
  EXPECT_EQ(flood("a", 2), 768);
  EXPECT_EQ(flood("b", 2), 192);
  EXPECT_EQ(flood("a", 1), 0);
  EXPECT_EQ(flood("c", 1), 60);
  EXPECT_EQ(flood("d", 1), 3);
  EXPECT_EQ(budget.used(), 1023 * kMiB);
  calls.clear();
  EXPECT_EQ(budget.used(), 0);
  EXPECT_EQ(flood("a", 1), 960);
  EXPECT_EQ(flood("b", 2), 48);
}

TEST(TokenBucket, ALargeCallWaitsForAFullBucketAndLeavesADebt) {
  const TokenBucket::Clock::time_point start;
  TokenBucket bucket(600, start);
  const auto wait = [&](int64_t tokens, int second) {
    return RetryTimeOf(bucket.Admit(tokens, start + seconds(second)), absl::Seconds(1))
        .value_or("none");
  };
  EXPECT_EQ(wait(100, 0), "none");
  EXPECT_EQ(wait(6000, 0), "10");
  EXPECT_EQ(wait(6000, 10), "none");
  bucket.Spend(595, start + seconds(10));
  EXPECT_EQ(wait(5, 10), "600");
  EXPECT_EQ(wait(5, 610), "none");

  // Idling saves up no more than a minute's tokens, and a new rate does not fill the bucket.
  EXPECT_EQ(wait(600, 9000), "none");
  bucket.SetRate(300, start + seconds(9000));
  EXPECT_EQ(wait(300, 9000), "60");
  bucket.SetRate(1200, start + seconds(9000));
  EXPECT_EQ(wait(1200, 9000), "15");
}

}  // namespace
}  // namespace loraplex
