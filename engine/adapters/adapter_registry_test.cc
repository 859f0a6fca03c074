#include "engine/adapters/adapter_registry.h"

#include <chrono>
#include <fstream>
#include <future>
#include <latch>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "common/status_testing.h"
#include "engine/test_rig.h"

namespace loraplex {
namespace {

using absl::StatusCode;
using testing::ElementsAre;

constexpr int64_t kBytes = FakeExecutor::kAdapterBytes;

bool IsReady(const Rig::Pending& pending) {
  return pending.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

std::string DigestOf(const absl::StatusOr<AdapterLease>& lease) {
  return lease.ok() ? (*lease)->front()->info.digest : lease.status().ToString();
}

AdapterStatus Listed(const Rig& rig, const std::string& id) {
  for (const AdapterStatus& status : rig.registry.List("", 100)) {
    if (status.id == id) return status;
  }
  return {};
}

TEST(AdapterRegistry, RefusesIdsThatCouldLeadOutOfTheFolder) {
  Rig rig;
  for (const std::string& id : std::vector<std::string>{
           "", ".", "..", "../x", "a/", (rig.directory / "a").string(), {"a\0", 2}, "a\n"}) {
    EXPECT_THAT(rig.Acquire(id), FailsWith(StatusCode::kInvalidArgument, "an id is one name"));
  }
  EXPECT_THAT(rig.Acquire("\x1b[2J"), FailsWith(StatusCode::kInvalidArgument, "\\x1b[2J"));
  EXPECT_THAT(rig.Acquire(std::string(256, 'x')), FailsWith(StatusCode::kInvalidArgument, "255"));
  EXPECT_THAT(rig.Acquire(std::string(255, 'x')), FailsWith(StatusCode::kNotFound, "xxx..."));
  std::ofstream(rig.directory / "README.md") << "A file.";
  EXPECT_THAT(rig.Acquire("README.md"), FailsWith(StatusCode::kNotFound, "README.md"));
  EXPECT_EQ(rig.executor.loads(), 0);
}

TEST(AdapterRegistry, CallersShareAReadThatHoldsUpNoOther) {
  Rig rig;
  auto first = rig.StartAcquire("slow");
  auto second = rig.StartAcquire("slow");
  EXPECT_OK(rig.Acquire("a"));
  EXPECT_FALSE(IsReady(first));
  rig.executor.AllowSlowLoads();
  EXPECT_EQ(*first.get().value(), *second.get().value());
  EXPECT_EQ(rig.executor.loads(), 2);
}

TEST(AdapterRegistry, AFailedReadEvictsNothingAndIsNotRemembered) {
  Rig rig({}, /*adapters_that_fit=*/1);
  ASSERT_OK(rig.Acquire("a"));
  FakeExecutor::WriteAdapter(rig.directory / "b", "");
  EXPECT_THAT(rig.Acquire("b"),
              FailsWith(StatusCode::kInvalidArgument, "adapter \"b\": adapter_config.json: empty"));
  EXPECT_EQ(Listed(rig, "a").tier, AdapterTier::kHost);
  FakeExecutor::WriteAdapter(rig.directory / "b", "b");
  EXPECT_OK(rig.Acquire("b"));
}

TEST(AdapterRegistry, AFolderThatChangesWhileItIsReadIsReadAgain) {
  Rig rig;
  auto pending = rig.StartAcquire("slow");
  rig.executor.AwaitLoadsBegun(1);
  FakeExecutor::WriteAdapter(rig.directory / "slow", "newer");
  rig.executor.AllowSlowLoads();
  EXPECT_EQ(DigestOf(pending.get()), "digest of newer");
  rig.executor.AwaitLoaded({"newer"});
}

TEST(AdapterRegistry, EvictsTheLeastRecentlyUsedAndNeverALeasedOne) {
  Rig rig({}, /*adapters_that_fit=*/2);
  for (const char* id : {"a", "b", "a"}) ASSERT_OK(rig.Acquire(id));
  ASSERT_OK_AND_ASSIGN(AdapterLease c, rig.Acquire("c"));
  rig.executor.AwaitLoaded({"a", "c"});
  ASSERT_OK_AND_ASSIGN(const AdapterLease b, rig.Acquire("b"));
  rig.executor.AwaitLoaded({"b", "c"});

  FakeExecutor::WriteAdapter(rig.directory / "a", "a2");
  auto a = rig.StartAcquire("a");
  EXPECT_FALSE(IsReady(a));
  EXPECT_EQ(rig.registry.stats().bytes, 2 * kBytes);
  c = nullptr;
  EXPECT_EQ(DigestOf(a.get()), "digest of a2");
  rig.executor.AwaitLoaded({"a2", "b"});
}

TEST(AdapterRegistry, AWaitingAdapterStopsNewLeasesOfTheOneInItsWay) {
  Rig rig({}, /*adapters_that_fit=*/1);
  ASSERT_OK(rig.Acquire("b"));
  ASSERT_OK_AND_ASSIGN(AdapterLease running, rig.Acquire("a"));
  const AdapterRef a = running->front();

  auto cancelled = rig.StartAcquire("b");
  EXPECT_FALSE(IsReady(cancelled));
  EXPECT_TRUE(a->recalled);
  rig.registry.Cancel(rig.last_ticket);
  EXPECT_FALSE(a->recalled);

  auto b = rig.StartAcquire("b");
  auto flood = rig.StartAcquire("a");
  auto another_b = rig.StartAcquire("b");
  EXPECT_FALSE(IsReady(flood));
  running = nullptr;
  {
    // One read serves all who waited for it.
    const auto leases = {b.get(), another_b.get()};
    for (const auto& lease : leases) EXPECT_EQ(DigestOf(lease), "digest of b");
    EXPECT_FALSE(IsReady(flood));
  }
  EXPECT_OK(flood.get());
}

TEST(AdapterRegistry, ATenantWaitsForOneLoadOfAnotherAndNotForAll) {
  Rig rig({}, /*adapters_that_fit=*/1);
  // Their sizes must be known, or all would be read at once.
  for (const char* id : {"b", "c", "dora", "activated"}) ASSERT_OK(rig.Acquire(id));
  ASSERT_OK_AND_ASSIGN(AdapterLease running, rig.Acquire("a"));
  std::vector<std::string> order;
  std::latch granted(4);
  const auto ask = [&](const char* tenant, const char* id) {
    const auto done = [&, id](const absl::StatusOr<AdapterLease>& lease) {
      order.emplace_back(lease.ok() ? id : "an error");
      granted.count_down();
    };
    rig.registry.Acquire({rig.Claim(id)}, done, tenant);
  };
  for (const char* id : {"b", "c", "dora"}) ask("heavy", id);
  ask("light", "activated");
  running = nullptr;
  granted.wait();
  EXPECT_THAT(order, ElementsAre("b", "activated", "c", "dora"));
}

TEST(AdapterRegistry, AgeingGetsAroundAnEndlessRequest) {
  Rig rig({}, /*adapters_that_fit=*/2);
  ASSERT_OK(rig.Acquire("c"));
  ASSERT_OK_AND_ASSIGN(const AdapterLease endless, rig.Acquire("a"));
  ASSERT_OK_AND_ASSIGN(AdapterLease busy, rig.Acquire("b"));
  auto cold = rig.StartAcquire("c");
  for (int i = 0; i < HostTier::kPatience; ++i) busy = rig.Acquire("b").value();
  auto held_back = rig.StartAcquire("b");
  EXPECT_FALSE(IsReady(held_back));
  busy = nullptr;
  EXPECT_OK(cold.get());
  EXPECT_OK(held_back.get());
}

TEST(AdapterRegistry, AReplaceIsAtomicAndAFailedOneChangesNothing) {
  Rig rig;
  ASSERT_OK_AND_ASSIGN(AdapterLease running, rig.Acquire("a"));
  EXPECT_OK(rig.registry.Load("a", {"a"}, {.pin = true}));
  EXPECT_THAT(rig.registry.Load("a", {"b"}, {}), FailsWith(StatusCode::kAlreadyExists, "replace"));
  FakeExecutor::WriteAdapter(rig.directory / "a", "");
  EXPECT_THAT(rig.registry.Load("a", {"a"}, {.replace = true}),
              FailsWith(StatusCode::kInvalidArgument, "empty"));
  EXPECT_THAT(rig.registry.Load("a", {"missing"}, {.replace = true}),
              FailsWith(StatusCode::kNotFound, "adapter \"a\""));
  EXPECT_EQ(DigestOf(rig.Acquire("a")), "digest of a");

  ASSERT_OK(rig.registry.Load("a", {"b"}, {.replace = true}));
  EXPECT_EQ(DigestOf(rig.Acquire("a")), "digest of b");
  EXPECT_TRUE(Listed(rig, "a").pinned);
  rig.executor.AwaitLoaded({"a", "b"});
  running = nullptr;
  rig.executor.AwaitLoaded({"b"});
}

TEST(AdapterRegistry, AReadThatBeganEarlierDoesNotUndoAReplace) {
  Rig rig;
  auto waiting = rig.StartAcquire("slow");
  std::thread earlier([&] { EXPECT_OK(rig.registry.Load("slow", {"slow"}, {.replace = true})); });
  rig.executor.AwaitLoadsBegun(2);
  EXPECT_OK(rig.registry.Load("slow", {"a"}, {.replace = true}));
  EXPECT_EQ(DigestOf(waiting.get()), "digest of a");
  rig.executor.AllowSlowLoads();
  earlier.join();
  EXPECT_EQ(DigestOf(rig.Acquire("slow")), "digest of a");
}

TEST(AdapterRegistry, AnUnloadedIdServesOnlyTheCallsThatHadClaimedIt) {
  Rig rig;
  ASSERT_OK(rig.registry.Pin("a", true));
  AdapterRegistry::Claim accepted = rig.Claim("a");
  ASSERT_OK(rig.registry.Unload("a"));
  EXPECT_THAT(rig.Acquire("a"), FailsWith(StatusCode::kNotFound, "unloaded"));
  EXPECT_THAT(rig.registry.Pin("a", true), FailsWith(StatusCode::kNotFound, "unloaded"));
  EXPECT_EQ(Listed(rig, "a").id, "");
  EXPECT_OK(rig.StartAcquire({accepted}).get());
  accepted = nullptr;
  rig.executor.AwaitLoaded({});
  EXPECT_THAT(rig.registry.Unload("missing"), FailsWith(StatusCode::kNotFound, "missing"));
  ASSERT_OK(rig.registry.Load("a", {"a"}, {}));
  EXPECT_OK(rig.Acquire("a"));
}

TEST(AdapterRegistry, PinsAreNeverEvictedAndRefuseWhatCouldNeverFit) {
  Rig rig({}, /*adapters_that_fit=*/2);
  ASSERT_OK(rig.registry.Pin("a", true));
  for (const char* id : {"b", "c"}) ASSERT_OK(rig.Acquire(id));
  rig.executor.AwaitLoaded({"a", "c"});
  EXPECT_THAT(rig.StartAcquire({rig.Claim("b"), rig.Claim("c")}).get(),
              FailsWith(StatusCode::kResourceExhausted, "pinned adapters hold 100"));
  ASSERT_OK(rig.registry.Pin("b", true));
  EXPECT_THAT(rig.registry.Pin("c", true), FailsWith(StatusCode::kResourceExhausted, "hold 200"));
  EXPECT_THAT(rig.Acquire("dora"),
              FailsWith(StatusCode::kResourceExhausted, "adapter_cache_bytes"));
  EXPECT_OK(rig.registry.Load("a", {"c"}, {.replace = true}));
  ASSERT_OK(rig.registry.Pin("b", false));
  EXPECT_OK(rig.Acquire("dora"));
}

TEST(AdapterRegistry, ListsFoldersAndLoadedIdsInPages) {
  Rig rig;
  std::filesystem::create_directory(rig.directory / "an empty folder");
  ASSERT_OK(rig.registry.Load("alias", {"c"}, {}));
  const AdapterRegistry::Claim unknown = rig.Claim("also missing");
  std::vector<std::string> ids;
  for (const AdapterStatus& status : rig.registry.List("a", 3)) ids.push_back(status.id);
  EXPECT_THAT(ids, ElementsAre("activated", "alias", "b"));
  EXPECT_EQ(Listed(rig, "alias").digest, "digest of c");
  EXPECT_EQ(Listed(rig, "b").tier, AdapterTier::kDisk);
}

TEST(AdapterRegistry, AListingSeesNewFoldersAndOneIdNeedsNone) {
  Rig rig;
  EXPECT_EQ(rig.registry.List("", 1).front().id, "a");
  FakeExecutor::WriteAdapter(rig.directory / "0", "0");
  EXPECT_EQ(rig.registry.Lookup("0").value().id, "0");
  EXPECT_EQ(rig.registry.List("", 1).front().id, "0");
  for (const char* id : {"missing", "a/../b", ""}) EXPECT_FALSE(rig.registry.Lookup(id));
}

TEST(AdapterRegistry, OnlyAnIdWithoutSettingsFollowsItsFolderOnceThatIsAtRest) {
  Rig rig;
  ASSERT_OK_AND_ASSIGN(const AdapterLease running, rig.Acquire("a"));
  ASSERT_OK(rig.registry.Load("b", {"b"}, {}));
  for (const char* id : {"a", "b"}) FakeExecutor::WriteAdapter(rig.directory / id, "newer");
  rig.registry.FollowFolders();
  EXPECT_EQ(DigestOf(rig.Acquire("a")), "digest of a");
  rig.registry.FollowFolders();
  EXPECT_EQ(DigestOf(rig.Acquire("a")), "digest of newer");
  EXPECT_EQ(DigestOf(rig.Acquire("b")), "digest of b");

  FakeExecutor::WriteAdapter(rig.directory / "a", "");
  for (int i = 0; i < 20; ++i) rig.registry.FollowFolders();
  EXPECT_EQ(DigestOf(rig.Acquire("a")), "digest of newer");
  EXPECT_EQ(rig.registry.stats().load_failures, 5);

  std::filesystem::remove_all(rig.directory / "a");
  for (int i = 0; i < 2; ++i) rig.registry.FollowFolders();
  EXPECT_THAT(rig.Acquire("a"), FailsWith(StatusCode::kNotFound, "no such folder"));
  rig.executor.AwaitLoaded({"a", "b"});
}

// A replace of "a" by "b" begins, and then a reread of "a", for a pin or for its changed folder.
void ExpectAReplaceToOutlastAReread(bool pin, bool replace_ends_first) {
  SCOPED_TRACE(pin ? "pin" : "follow");
  const std::filesystem::path directory = FakeExecutor::MakeAdapterDir({"a", "b"});
  std::latch replace_may_end(1);
  const auto hold_b = [&](const std::filesystem::path& folder, const auto&...) {
    if (folder.filename() == "b") replace_may_end.wait();
    return AdapterAttachment();
  };
  FakeExecutor executor({});
  AdapterRegistry registry(executor, {.directory = directory, .read_attachment = hold_b},
                           10 * kBytes);
  if (!pin) {
    ASSERT_OK(registry.Pin("a", true));
  }
  FakeExecutor::WriteAdapter(directory / "a", "slow");
  registry.FollowFolders();

  const int loads = executor.loads();
  std::thread replace([&] { EXPECT_OK(registry.Load("a", {"b"}, {.replace = true})); });
  executor.AwaitLoadsBegun(loads + 1);
  std::thread reread([&] {
    if (pin) {
      EXPECT_OK(registry.Pin("a", true));
    } else {
      registry.FollowFolders();
    }
  });
  executor.AwaitLoadsBegun(loads + 2);
  for (const bool is_replace : {replace_ends_first, !replace_ends_first}) {
    if (is_replace) {
      replace_may_end.count_down();
      replace.join();
    } else {
      executor.AllowSlowLoads();
      reread.join();
    }
  }

  const AdapterStatus status = registry.Lookup("a").value_or(AdapterStatus());
  EXPECT_EQ(status.digest, "digest of b");
  EXPECT_EQ(status.settings.path, "b");
  EXPECT_TRUE(status.pinned);
}

TEST(AdapterRegistry, ARereadThatEndsFirstDoesNotCancelAReplace) {
  for (const bool pin : {false, true})
    ExpectAReplaceToOutlastAReread(pin, /*replace_ends_first=*/false);
}

TEST(AdapterRegistry, ARereadThatEndsLastDoesNotUndoAReplace) {
  for (const bool pin : {false, true})
    ExpectAReplaceToOutlastAReread(pin, /*replace_ends_first=*/true);
}

TEST(AdapterRegistry, APinThatAChangeOvertakesPinsTheNewVersion) {
  Rig rig;
  std::thread pin([&] { EXPECT_OK(rig.registry.Pin("slow", true)); });
  rig.executor.AwaitLoadsBegun(1);
  EXPECT_OK(rig.registry.Change("slow", {"b"}));
  rig.executor.AllowSlowLoads();
  pin.join();
  EXPECT_EQ(Listed(rig, "slow").digest, "digest of b");
  EXPECT_TRUE(Listed(rig, "slow").pinned);
}

TEST(AdapterRegistry, AChangeIsCheckedWhetherOrNotTheIdWasUsed) {
  Rig rig;
  ASSERT_OK(rig.registry.Declare("alias", {"a"}));
  EXPECT_THAT(rig.registry.Change("alias", {"typo"}), FailsWith(StatusCode::kNotFound, "typo"));
  EXPECT_THAT(rig.registry.Change("alias", {.path = "b", .digest = "digest of c"}),
              FailsWith(StatusCode::kFailedPrecondition, "digest of b"));
  EXPECT_EQ(Listed(rig, "alias").settings.path, "a");
  ASSERT_OK(rig.registry.Change("alias", {.path = "c", .digest = "digest of c"}));
  rig.executor.AwaitLoaded({});
  EXPECT_EQ(DigestOf(rig.Acquire("alias")), "digest of c");
}

TEST(AdapterRegistry, RandomClientsAndChangesAllFinishAndLeaveNothingBehind) {
  Rig rig({}, /*adapters_that_fit=*/2);
  const std::string ids[] = {"a", "b", "c", "dora"};
  const auto client = [&](uint32_t seed) {
    std::mt19937 random(seed);
    for (int i = 0; i < 40; ++i) {
      const size_t first = random() % 4;
      std::vector<AdapterRegistry::Claim> claims;
      for (size_t k = 0; k <= random() % 2; ++k) {
        if (auto claim = rig.registry.ClaimId(ids[(first + k) % 4]); claim.ok())
          claims.push_back(*claim);
      }
      const auto done = std::make_shared<std::promise<absl::Status>>();
      const auto ticket = rig.registry.Acquire(
          claims,
          [done](const absl::StatusOr<AdapterLease>& lease) { done->set_value(lease.status()); });
      if (random() % 5 == 0) {
        rig.registry.Cancel(ticket);
      } else {
        EXPECT_OK(done->get_future().get());
      }
      EXPECT_LE(rig.registry.stats().bytes, 2 * kBytes);
      if (random() % 8 == 0) {
        EXPECT_OK(rig.registry.Load(ids[first], {ids[i % 4]}, {.replace = true}));
      }
      if (random() % 16 == 0) rig.registry.Unload(ids[first]).IgnoreError();
    }
  };
  {
    std::vector<std::jthread> clients(6);
    for (uint32_t seed = 0; seed < clients.size(); ++seed)
      clients[seed] = std::jthread(client, seed);
  }
  for (const std::string& id : ids) rig.registry.Forget(id);
  rig.executor.AwaitLoaded({});
  EXPECT_EQ(rig.registry.stats().waiting, 0);
}

}  // namespace
}  // namespace loraplex
