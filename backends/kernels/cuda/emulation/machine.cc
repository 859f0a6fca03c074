#include "backends/kernels/cuda/emulation/machine.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

namespace loraplex::cuda::emulation {
namespace {

constexpr size_t kStackBytes = size_t{64} * 1024;
constexpr int kMaxThreads = 1024;
// As bytes, NaN in every float type.
constexpr int kPoison = 0xff;

// Of __builtin_setjmp. swapcontext would make a system call at each switch.
using JumpBuffer = std::array<void*, 5>;

[[gnu::noinline]] void Jump(JumpBuffer& to) { __builtin_longjmp(to.data(), 1); }

[[gnu::noinline]] void Switch(JumpBuffer& from, JumpBuffer& to) {
  if (__builtin_setjmp(from.data()) == 0) Jump(to);
}

[[gnu::noinline]] void Enter(JumpBuffer& from, const ucontext_t& to) {
  if (__builtin_setjmp(from.data()) == 0) setcontext(&to);
}

struct Copy {
  void* to;
  const void* from;
  int group;
};

struct Fiber {
  enum class State { kReady, kAtCollective, kAtBarrier, kDone };

  std::unique_ptr<std::byte[]> stack;
  JumpBuffer resume = {};
  State state = State::kDone;
  WarpOperation operation = nullptr;
  void* operands = nullptr;
  std::vector<Copy> copies;
  int committed_groups = 0;
};

struct Machine {
  Fiber& current() { return fibers[place.thread]; }

  void Park(Fiber::State state) {
    current().state = state;
    Switch(current().resume, scheduler);
  }

  std::vector<Fiber> fibers{kMaxThreads};
  JumpBuffer scheduler = {};
  Place place;
  const std::function<void(void*)>* body = nullptr;
  std::span<std::byte> shared;
  // NOLINTNEXTLINE(bugprone-random-generator-seed): a failure should repeat.
  std::minstd_rand random{1};
};

// Set while a grid runs. A plain pointer is quicker to reach than the object.
thread_local Machine* machine = nullptr;

// A fiber lives on from block to block.
void FiberMain() {
  for (;;) {
    (*machine->body)(machine->shared.data());
    if (!machine->current().copies.empty()) Fail("a thread ended with copies in flight");
    machine->Park(Fiber::State::kDone);
  }
}

void Resume(int thread) {
  machine->place.thread = thread;
  Fiber& fiber = machine->current();
  if (fiber.stack != nullptr) return Switch(machine->scheduler, fiber.resume);
  fiber.stack = std::make_unique_for_overwrite<std::byte[]>(kStackBytes);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_size = kStackBytes};
  context.uc_link = nullptr;
  makecontext(&context, FiberMain, 0);
  Enter(machine->scheduler, context);
}

// Until each lane has ended or waits at the block's barrier.
void RunWarp(int warp) {
  const std::span<Fiber> lanes = std::span(machine->fibers).subspan(warp * kWarp, kWarp);
  for (;;) {
    const int order = static_cast<int>(machine->random() % kWarp);
    for (int i = 0; i < kWarp; ++i) {
      if (lanes[i ^ order].state == Fiber::State::kReady) Resume(warp * kWarp + (i ^ order));
    }
    if (std::ranges::count(lanes, Fiber::State::kAtCollective, &Fiber::state) == 0) return;
    std::array<void*, kWarp> operands;
    for (int i = 0; i < kWarp; ++i) {
      if (lanes[i].state != Fiber::State::kAtCollective ||
          lanes[i].operation != lanes[0].operation) {
        Fail("only part of a warp reached an operation of the whole warp");
      }
      operands[i] = lanes[i].operands;
      lanes[i].state = Fiber::State::kReady;
    }
    lanes[0].operation(operands);
  }
}

void RunBlock(int threads) {
  std::memset(machine->shared.data(), kPoison, machine->shared.size());
  const std::span<Fiber> fibers = std::span(machine->fibers).first(threads);
  std::vector<int> warps(threads / kWarp);
  std::iota(warps.begin(), warps.end(), 0);
  for (;;) {
    for (Fiber& fiber : fibers) fiber.state = Fiber::State::kReady;
    std::ranges::shuffle(warps, machine->random);
    for (const int warp : warps) RunWarp(warp);
    const auto done = std::ranges::count(fibers, Fiber::State::kDone, &Fiber::state);
    if (done == threads) return;
    if (done > 0) Fail("only part of a block reached a barrier");
  }
}

}  // namespace

LaunchStatus RunGrid(Dim grid, int threads, size_t shared_bytes,
                     const std::function<void(void* shared)>& thread) {
  if (std::min({grid.x, grid.y, grid.z}) < 0 || std::max(grid.y, grid.z) > kMostGridRows ||
      threads > kMaxThreads || threads % kWarp != 0) {
    return {"invalid configuration argument"};
  }
  thread_local Machine of_this_thread;
  machine = &of_this_thread;
  std::vector<std::byte> shared(shared_bytes);
  machine->shared = shared;
  machine->body = &thread;
  machine->place.grid = grid;
  const int64_t blocks = int64_t{grid.x} * grid.y * grid.z;
  // The order depends on the shape alone, so the blocks of peers meet.
  const bool backwards = blocks % 3 != 0;
  for (int64_t i = 0; i < blocks; ++i) {
    const int64_t block = backwards ? blocks - 1 - i : i;
    machine->place.block = {static_cast<int>(block % grid.x),
                            static_cast<int>(block / grid.x % grid.y),
                            static_cast<int>(block / grid.x / grid.y)};
    RunBlock(threads);
  }
  return {};
}

void Fail(const char* rule) {
  const Place& place = machine->place;
  std::fprintf(stderr, "Emulated kernel, block (%d, %d, %d), thread %d: %s\n", place.block.x,
               place.block.y, place.block.z, place.thread, rule);
  std::abort();
}

const Place& CurrentPlace() { return machine->place; }

bool IsShared(const void* address, size_t bytes) {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(machine->shared.data());
  return offset < machine->shared.size() && offset + bytes <= machine->shared.size();
}

void BlockBarrier() { machine->Park(Fiber::State::kAtBarrier); }

void WarpCollective(WarpOperation operation, void* operands) {
  machine->current().operation = operation;
  machine->current().operands = operands;
  machine->Park(Fiber::State::kAtCollective);
}

void QueueCopy(void* to, const void* from) {
  std::memset(to, kPoison, sizeof(Pack));
  Fiber& fiber = machine->current();
  fiber.copies.push_back({to, from, fiber.committed_groups});
}

void CommitQueuedCopies() { ++machine->current().committed_groups; }

void LandCopies(int pending_groups) {
  static constexpr Pack kZeros = {};
  Fiber& fiber = machine->current();
  std::erase_if(fiber.copies, [&](const Copy& copy) {
    if (copy.group >= fiber.committed_groups - pending_groups) return false;
    std::memcpy(copy.to, copy.from != nullptr ? copy.from : &kZeros, sizeof(Pack));
    return true;
  });
}

}  // namespace loraplex::cuda::emulation
