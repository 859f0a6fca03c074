#include "backends/parallel/worker_links.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "backends/parallel/control.grpc.pb.h"
#include "backends/parallel/heartbeat.h"
#include "backends/parallel/local_ranks.h"
#include "backends/parallel/rank_secret.h"
#include "backends/parallel/wire.h"
#include "common/status_macros.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "spdlog/spdlog.h"

namespace loraplex {
namespace {

using Stream = grpc::ServerReaderWriter<control::Command, control::Report>;

// How long workers have to hang up after they are told to stop.
constexpr std::chrono::seconds kStopGrace(2);

control::Command StopCommand(const absl::Status& outcome) {
  control::Command command;
  *command.mutable_stop() = Encode(outcome);
  return command;
}

class GrpcLinks final : public WorkerLinks, public control::Leader::Service {
 public:
  GrpcLinks(int nodes, control::Hello own, std::string secret)
      : own_(std::move(own)), secret_(std::move(secret)), links_(nodes) {
    for (int node = 1; node < nodes; ++node) missing_.push_back(node);
  }

  ~GrpcLinks() override {
    if (server_) server_->Shutdown(std::chrono::system_clock::now() + kStopGrace);
  }

  bool Start(const std::string& address, std::chrono::milliseconds heartbeat) {
    grpc::ServerBuilder builder;
    builder.AddListeningPort(address, grpc::InsecureServerCredentials());
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    for (const auto& [name, value] : HeartbeatArguments(heartbeat)) {
      builder.AddChannelArgument(name, value);
    }
    builder.SetMaxReceiveMessageSize(kMaxControlBytes);
    server_ = builder.RegisterService(this).BuildAndStart();
    return server_ != nullptr;
  }

  absl::Status AwaitWorkers(std::chrono::steady_clock::time_point deadline) override {
    std::unique_lock lock(mutex_);
    const auto over = [this] { return missing_.empty() || outcome_; };
    while (!over()) {
      const std::string nodes = absl::StrJoin(missing_, ", ");
      const auto now = std::chrono::steady_clock::now();
      if (now >= deadline) {
        return absl::DeadlineExceededError(absl::StrCat("gave up waiting for node ", nodes));
      }
      spdlog::info("Waiting for node {} to join", nodes);
      changed_.wait_until(lock, std::min(deadline, now + kWaitLogPeriod), over);
    }
    return outcome_.value_or(absl::OkStatus());
  }

  void Send(int node, const control::Command& command) override {
    const std::lock_guard lock(links_[node].mutex);
    // When a write fails, so does the read in Join.
    if (links_[node].stream != nullptr) links_[node].stream->Write(command);
  }

  absl::StatusOr<control::Report> Call(int node, control::Command command) override {
    command.set_id(++last_id_);
    Send(node, command);
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return answers_.contains(command.id()) || outcome_; });
    const auto answer = answers_.extract(command.id());
    if (!answer) return outcome_->ok() ? absl::UnavailableError("shutting down") : *outcome_;
    RETURN_IF_ERROR(Decode(answer.mapped().status()));
    return std::move(answer.mapped());
  }

  void Post(int node, control::Command command, std::function<void()> answered) override {
    command.set_id(++last_id_);
    {
      const std::lock_guard lock(mutex_);
      posted_[command.id()] = std::move(answered);
    }
    Send(node, command);
  }

  void End(const absl::Status& outcome) override {
    {
      const std::lock_guard lock(mutex_);
      if (outcome_) return;
      outcome_ = outcome;
      if (!outcome.ok() && abort_) abort_(outcome);
    }
    changed_.notify_all();
    for (size_t node = 1; node < links_.size(); ++node) Send(node, StopCommand(outcome));
  }

  void OnFailure(std::function<void(const absl::Status&)> abort) override {
    const std::lock_guard lock(mutex_);
    abort_ = std::move(abort);
    if (outcome_ && !outcome_->ok()) abort_(*outcome_);
  }

  absl::Status Health() const override {
    const std::lock_guard lock(mutex_);
    return outcome_.value_or(absl::OkStatus());
  }

  grpc::Status Greet(grpc::ServerContext*, grpc::ServerReader<control::Report>*,
                     control::Greeting* greeting) override {
    greeting->set_challenge(challenge_);
    return grpc::Status::OK;
  }

  grpc::Status Join(grpc::ServerContext* context, Stream* stream) override {
    const auto& metadata = context->client_metadata();
    const std::string challenges = absl::StrCat(challenge_, MetadataValue(metadata, kChallengeKey));
    if (!IsProof(MetadataValue(metadata, kProofKey), secret_, kWorkerSpeaker, challenges)) {
      spdlog::warn("Refused {}: it has another --rank_secret_file, or an older version",
                   context->peer());
      return {grpc::StatusCode::UNAUTHENTICATED, "no proof of the group's secret"};
    }
    context->AddInitialMetadata(kProofKey, Prove(secret_, kLeaderSpeaker, challenges));
    stream->SendInitialMetadata();

    control::Report report;
    if (!stream->Read(&report) || !report.has_hello()) {
      return {grpc::StatusCode::INVALID_ARGUMENT, "expected a hello"};
    }
    const int node = report.hello().node_rank();
    if (const absl::Status admitted = Admit(report.hello(), stream); !admitted.ok()) {
      spdlog::warn("Refused a worker: {}", admitted.message());
      stream->Write(StopCommand(admitted));
      return grpc::Status::OK;
    }
    spdlog::info("Node {} joined", node);
    while (stream->Read(&report)) Receive(node, report);
    SetStream(node, nullptr);
    End(absl::UnavailableError(absl::StrCat("lost node ", node, ": it exited or went silent")));
    return grpc::Status::OK;
  }

 private:
  struct Link {
    // A stream takes one write at a time, and is gone when Join returns.
    std::mutex mutex;
    Stream* stream = nullptr;
  };

  absl::Status Admit(const control::Hello& hello, Stream* stream) {
    absl::Status same = CheckSameSetup(own_, hello);
    std::unique_lock lock(mutex_);
    if (outcome_) return outcome_->ok() ? absl::UnavailableError("shutting down") : *outcome_;
    if (!same.ok()) {
      // A group that is complete has nothing to fear from a stray process.
      const bool starting = !missing_.empty();
      lock.unlock();
      if (starting) End(same);
      return same;
    }
    if (std::erase(missing_, hello.node_rank()) == 0) {
      return Invalid("another process has joined with --node_rank=", hello.node_rank());
    }
    SetStream(hello.node_rank(), stream);
    changed_.notify_all();
    return absl::OkStatus();
  }

  void SetStream(int node, Stream* stream) {
    const std::lock_guard lock(links_[node].mutex);
    links_[node].stream = stream;
  }

  void Receive(int node, const control::Report& report) {
    if (report.id() == 0) {
      End(absl::UnavailableError(
          absl::StrCat("node ", node, " failed: ", report.status().message())));
      return;
    }
    std::unique_lock lock(mutex_);
    if (const auto posted = posted_.extract(report.id())) {
      lock.unlock();
      posted.mapped()();
      return;
    }
    answers_[report.id()] = report;
    changed_.notify_all();
  }

  const control::Hello own_;
  const std::string secret_;
  const std::string challenge_ = NewChallenge();
  std::vector<Link> links_;  // By node.
  std::atomic<int64_t> last_id_ = 0;

  // Guards the next five. Never held while writing to a stream.
  mutable std::mutex mutex_;
  std::vector<int> missing_;
  std::map<int64_t, control::Report> answers_;
  std::map<int64_t, std::function<void()>> posted_;
  std::optional<absl::Status> outcome_;
  std::function<void(const absl::Status&)> abort_;
  std::condition_variable changed_;

  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<WorkerLinks>> WorkerLinks::Listen(
    const std::string& address, int nodes, control::Hello own, std::string secret,
    std::chrono::milliseconds heartbeat) {
  auto links = std::make_shared<GrpcLinks>(nodes, std::move(own), std::move(secret));
  if (!links->Start(address, heartbeat)) {
    return absl::UnavailableError(absl::StrCat(
        "cannot listen on ", address, ": --leader_address must be a free port of node 0 itself"));
  }
  return links;
}

}  // namespace loraplex
