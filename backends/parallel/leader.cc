#include "backends/parallel/leader.h"

#include <algorithm>
#include <iterator>
#include <random>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "backends/collectives/c10d_group.h"
#include "backends/collectives/ip_address.h"
#include "backends/parallel/in_parallel.h"
#include "backends/parallel/option_spellings.h"
#include "backends/parallel/rank_secret.h"
#include "backends/parallel/sent_files.h"
#include "backends/parallel/wire.h"
#include "backends/parallel/worker_links.h"
#include "common/status_macros.h"
#include "common/worker_pool.h"
#include "spdlog/spdlog.h"

namespace loraplex {
namespace {

using Clock = std::chrono::steady_clock;

// Stands for the ranks of another node. It returns no results, and its steps count as finished at
// once: the worker itself waits for them before it unloads an adapter.
class RemoteNode final : public Executor {
 public:
  RemoteNode(std::shared_ptr<WorkerLinks> links, int node, ModelInfo info)
      : links_(std::move(links)), node_(node), info_(std::move(info)) {}

  const ModelInfo& info() const override { return info_; }
  absl::Status Health() const override { return links_->Health(); }

  std::future<absl::StatusOr<StepResult>> Submit(StepPlan plan) override {
    control::Command command;
    *command.mutable_step() = Encode(plan);
    links_->Send(node_, command);
    if (plan.masks) {
      mask_sender_.Post([this, masks = std::move(plan.masks)] {
        control::Command command;
        *command.mutable_masks() = Encode(masks->Wait());
        links_->Send(node_, command);
      });
    }
    return FinishedStep(StepResult());
  }

  absl::StatusOr<AdapterInfo> LoadAdapter(AdapterHandle handle,
                                          const AdapterSource& source) override {
    RETURN_IF_ERROR(SendFilesOfUpload(*links_, node_, handle, source.folder));
    control::Command command;
    *command.mutable_load() = Encode(handle, source);
    ASSIGN_OR_RETURN(const control::Report report, links_->Call(node_, std::move(command)));
    return Decode(report.adapter());
  }

  void UnloadAdapter(AdapterHandle handle) override {
    control::Command command;
    command.set_unload(handle);
    // Fails only if the node is gone, and its adapters with it.
    links_->Call(node_, std::move(command)).IgnoreError();
  }

  void MoveAdapters(const std::vector<AdapterHandle>& off, const std::vector<AdapterHandle>& on,
                    const std::function<void()>& arrived) override {
    control::Command command;
    command.mutable_moves()->mutable_off()->Assign(off.begin(), off.end());
    command.mutable_moves()->mutable_on()->Assign(on.begin(), on.end());
    links_->Post(node_, std::move(command), arrived);
  }

 private:
  const std::shared_ptr<WorkerLinks> links_;
  const int node_;
  const ModelInfo info_;
  // This waits for each step's masks in turn.
  WorkerPool mask_sender_{1};
};

// A pod's name may enter DNS some time after the pod has started.
absl::StatusOr<std::string> AwaitOwnIp(const std::string& host, Clock::time_point deadline) {
  for (int attempt = 0;; ++attempt) {
    absl::StatusOr<std::string> ip = ResolveIp(host);
    if (ip.ok() || Clock::now() >= deadline) return ip;
    if (attempt % kWaitLogPeriod.count() == 0) {
      spdlog::info("Waiting for --leader_address: {}", ip.status().message());
    }
    std::this_thread::sleep_for(std::chrono::seconds(1));
  }
}

// Fails unless every worker can open the board, which is what being on one host means here.
absl::StatusOr<std::shared_ptr<SharedBoard>> ShareBoard(const Layout& layout,
                                                        const std::filesystem::path& folder,
                                                        WorkerLinks& links) {
  std::random_device random;
  control::Command command;
  command.set_open_board(absl::StrCat("loraplex-", random(), "-", random(), "-", random()));
  const std::filesystem::path file = folder / command.open_board();
  const absl::Cleanup remover = [&file] {
    std::error_code ignored;
    std::filesystem::remove(file, ignored);
  };
  ASSIGN_OR_RETURN(std::shared_ptr<SharedBoard> board, SharedBoard::CreateFile(file, layout.ranks));
  for (int node = 1; node < layout.nodes; ++node) {
    RETURN_IF_ERROR(WithContext(links.Call(node, command).status(), absl::StrCat("node ", node)));
  }
  return board;
}

// A board, or null if the group is to run on c10d.
absl::StatusOr<std::shared_ptr<SharedBoard>> ChooseTransport(const Layout& layout,
                                                             const NodeEnvironment& environment,
                                                             WorkerLinks& links) {
  const ReducePath reduce = layout.rank_options.reduce;
  if (reduce == ReducePath::kC10d) return nullptr;
  absl::StatusOr<std::shared_ptr<SharedBoard>> board =
      ShareBoard(layout, environment.shared_memory_folder, links);
  RETURN_IF_ERROR(links.Health());
  if (board.ok()) return board;
  if (reduce != ReducePath::kAuto) {
    return Invalid("--reduce=", Spell(kReduceSpellings, reduce),
                   " needs all nodes to share memory, ", "and they do not (",
                   board.status().message(), "); use auto or c10d");
  }
  spdlog::info("The nodes share no memory ({})", board.status().message());
  return nullptr;
}

absl::StatusOr<std::unique_ptr<Executor>> StartRanks(const Layout& layout,
                                                     const NodeEnvironment& environment,
                                                     const std::string& ip,
                                                     const std::shared_ptr<WorkerLinks>& links) {
  MeetingPoint point = {.store_ip = ip, .challenge = NewChallenge()};
  ASSIGN_OR_RETURN(point.board, ChooseTransport(layout, environment, *links));
  C10dStore store;
  if (!point.board) {
    ASSIGN_OR_RETURN(store, StartC10dStore(ip));
    point.store_port = store.port;
  }
  spdlog::info("Loading {} ranks on {} nodes, which reduce through {}", layout.ranks, layout.nodes,
               point.board ? "shared memory" : "c10d");

  control::Command start;
  start.mutable_start()->set_store_ip(ip);
  start.mutable_start()->set_store_port(point.store_port);
  start.mutable_start()->set_challenge(point.challenge);
  LocalRanks local;
  std::vector<Member> remote(layout.nodes - 1);
  const auto load = [&](int node) -> absl::Status {
    if (node == 0) {
      ASSIGN_OR_RETURN(local, LoadLocalRanks(layout, environment, point));
      return absl::OkStatus();
    }
    const std::string name = absl::StrCat("node ", node);
    const absl::StatusOr<control::Report> report = links->Call(node, start);
    RETURN_IF_ERROR(WithContext(report.status(), name));
    remote[node - 1] = {name, std::make_unique<RemoteNode>(links, node, Decode(report->model()))};
    return absl::OkStatus();
  };
  // The first failure ends the links, and with them the wait for the other nodes.
  InParallel(layout.nodes, [&](int node) {
    absl::Status status = load(node);
    if (!status.ok()) links->End(status);
    return status;
  });
  RETURN_IF_ERROR(links->Health());

  links->OnFailure(std::move(local.abort));
  std::ranges::move(remote, std::back_inserter(local.members));
  return CreateLockstep(std::move(local.members),
                        [links](const absl::Status& health) { links->End(health); });
}

}  // namespace

absl::StatusOr<std::unique_ptr<Executor>> CreateLeader(const Layout& layout,
                                                       const NodeEnvironment& environment) {
  const Clock::time_point deadline = Clock::now() + environment.join_timeout;
  ASSIGN_OR_RETURN(control::Hello hello, MakeHello(layout.rank_options));
  ASSIGN_OR_RETURN(const std::string ip, AwaitOwnIp(layout.leader.host, deadline));
  const std::string address = JoinHostPort(ip, layout.leader.port);
  ASSIGN_OR_RETURN(const std::shared_ptr<WorkerLinks> links,
                   WorkerLinks::Listen(address, layout.nodes, std::move(hello),
                                       layout.rank_options.rank_secret, environment.heartbeat));
  spdlog::info("Listening for the other nodes on {}", address);

  const absl::Status joined = links->AwaitWorkers(deadline);
  absl::StatusOr<std::unique_ptr<Executor>> executor =
      joined.ok() ? StartRanks(layout, environment, ip, links) : joined;
  if (!executor.ok()) links->End(executor.status());
  return executor;
}

}  // namespace loraplex
