// These functions spread the compute threads of a process over the NUMA nodes of its machine. A
// thread is kept to a node and never to one CPU, so the system can still move it out of the way of
// other work.

#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_PLACEMENT_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_PLACEMENT_H_

#include <span>
#include <string>
#include <vector>

namespace loraplex::cpu {

// Cpus are the system's numbers of some CPUs, in ascending order.
using Cpus = std::vector<int>;

// NodeThreads are consecutive threads of one rank that run on the same node.
struct NodeThreads {
  Cpus cpus;
  int threads = 0;

  bool operator==(const NodeThreads&) const = default;
};

// A Placement covers the threads of one rank in order. An empty one leaves them to the system.
using Placement = std::vector<NodeThreads>;

// Returns the calling thread's affinity mask, which the cgroup's cpuset has narrowed already. It is
// empty if the system does not tell.
Cpus AllowedCpus();

// Keeps the calling thread to `cpus` from now on. If the system refuses, the thread stays as it is.
void KeepThreadTo(const Cpus& cpus);

// Groups the `allowed` CPUs by node, in the order of each node's first. The result is empty unless
// each CPU is on exactly one of the nodes that `folder` lists.
std::vector<Cpus> GroupByNode(const Cpus& allowed,
                              const std::string& folder = "/sys/devices/system/node");

// Places rank `rank` of a process that has `ranks` of `threads` threads each. Nodes get threads in
// proportion to their CPUs, rank after rank. A process that would fit in one node, or that takes no
// more than half of the CPUs, is not placed: it may share the machine, and only the system sees
// which nodes the others leave free.
Placement PlaceRank(std::span<const Cpus> nodes, int rank, int ranks, int threads);

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_PLACEMENT_H_
