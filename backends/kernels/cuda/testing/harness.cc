#include "backends/kernels/cuda/testing/harness.h"

#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <numbers>
#include <random>
#include <span>
#include <string_view>
#include <utility>

namespace loraplex::cuda::testing {
namespace {

std::map<std::string, void (*)()>& Cases() {
  static std::map<std::string, void (*)()> cases;
  return cases;
}

// Of the case that runs.
struct State {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): a failure should repeat.
  std::mt19937 random{std::mt19937::default_seed};
  std::normal_distribution<double> normal;
  std::vector<std::shared_ptr<std::byte>> memory;
  int32_t* counters = nullptr;
  std::string description;
  int failures = 0;
};
State state;

bool Passes(void (*run)()) {
  state.counters = Upload(std::vector<int32_t>(kCounters));
  run();
  Check(std::count(state.counters, state.counters + kCounters, 0) == kCounters,
        "a counter is not zero again");
  return std::exchange(state, {}).failures == 0;
}

}  // namespace

Case::Case(const char* name, void (*run)()) { Cases()[name] = run; }

void Describe(std::string what) { state.description = std::move(what); }

void Check(bool passed, const std::string& what, std::source_location where) {
  constexpr int kMostShown = 10;
  if (passed || ++state.failures > kMostShown) return;
  std::printf("%s:%u: %s [%s]\n", where.file_name(), where.line(), what.c_str(),
              state.description.c_str());
}

void Run(LaunchStatus status, std::source_location where) {
  if (status.ok()) status = Synchronize(ThreadStream());
  if (!status.ok()) Check(false, status.error, where);
}

double Normal(double deviation) { return state.normal(state.random) * deviation; }
int Uniform(int first, int last) {
  return std::uniform_int_distribution(first, last)(state.random);
}

void* Poisoned(int64_t bytes) {
  return std::memset(state.memory.emplace_back(Allocate(bytes)).get(), 0xff, bytes);
}

float* NormalFloats(int64_t count, double deviation) {
  auto* const values = Poisoned<float>(count);
  std::generate_n(values, count, [&] { return Normal(deviation); });
  return values;
}

int32_t* Counters() { return state.counters; }

Table::Table(int rows, int width, DType type, Layout layout) : height_(rows), width_(width) {
  const int offset = layout == Layout::kOdd ? 1 : 0;
  const int64_t stride = layout == Layout::kAligned ? width / 8 * 8 + 8 : width + 3 * offset;
  auto* const memory = Poisoned<std::byte>((rows * stride + offset) * ElementBytes(type));
  rows_ = {memory + offset * ElementBytes(type), stride, type};
}

Table& Table::Randomize(double deviation) {
  for (int i = 0; i < height_ * width_; ++i) Set(i / width_, i % width_, Normal(deviation));
  return *this;
}

std::byte* Table::Address(int64_t row, int64_t column) const {
  return static_cast<std::byte*>(rows_.data) +
         (row * rows_.stride + column) * ElementBytes(rows_.type);
}

double Table::At(int64_t row, int64_t column) const {
  if (rows_.type == DType::kFloat32) return *reinterpret_cast<float*>(Address(row, column));
  const uint16_t bits = *reinterpret_cast<uint16_t*>(Address(row, column));
  if (rows_.type == DType::kBFloat16) return std::bit_cast<float>(uint32_t{bits} << 16);
  return static_cast<float>(std::bit_cast<_Float16>(bits));
}

void Table::Set(int64_t row, int64_t column, double value) {
  const auto single = static_cast<float>(value);
  if (rows_.type == DType::kFloat32) {
    *reinterpret_cast<float*>(Address(row, column)) = single;
    return;
  }
  *reinterpret_cast<uint16_t*>(Address(row, column)) =
      rows_.type == DType::kBFloat16 ? std::bit_cast<uint32_t>(single) >> 16
                                     : std::bit_cast<uint16_t>(static_cast<_Float16>(single));
}

std::vector<double> Table::Values() const {
  std::vector<double> values(static_cast<size_t>(height_) * width_);
  for (int i = 0; i < height_ * width_; ++i) values[i] = At(i / width_, i % width_);
  return values;
}

void Table::ExpectClose(const std::vector<double>& expected, DType precision,
                        std::source_location where) const {
  const std::vector<double> actual = Values();
  if (actual.size() != expected.size()) return Check(false, "the sizes differ", where);
  double largest = 0;
  for (const double value : expected) largest = std::max(largest, std::abs(value));
  const double tolerance = precision == DType::kFloat32   ? 1e-5
                           : precision == DType::kFloat16 ? 2e-3
                                                          : 1.6e-2;
  for (size_t i = 0; i < actual.size(); ++i) {
    if (std::abs(actual[i] - expected[i]) <= tolerance * largest) continue;
    return Check(false,
                 "(" + std::to_string(i / width_) + ", " + std::to_string(i % width_) + ") is " +
                     std::to_string(actual[i]) + ", not " + std::to_string(expected[i]),
                 where);
  }
  for (int row = 0; row < height_; ++row) {
    Check(std::all_of(Address(row, width_), Address(row + 1, 0),
                      [](std::byte byte) { return byte == std::byte{0xff}; }),
          "written past the end of a row", where);
  }
}

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double Gelu(double x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

std::vector<double> Normalized(std::vector<double> values, int width, const RowNorm& norm) {
  for (size_t first = 0; first < values.size(); first += width) {
    const std::span run = std::span(values).subspan(first, width);
    double squares = 0;
    for (const double value : run) squares += value * value;
    for (int i = 0; i < width; ++i) {
      run[i] *= norm.weight[i] / std::sqrt(squares / width + norm.epsilon);
    }
  }
  return values;
}

}  // namespace loraplex::cuda::testing

int main(int argc, char** argv) {
  namespace testing = loraplex::cuda::testing;
  const bool has_device = testing::HasDevice();
  // Where Bazel asks for a JUnit report.
  const char* const path = std::getenv("XML_OUTPUT_FILE");
  std::ofstream report(path != nullptr ? path : "/dev/null");
  report << "<testsuites><testsuite name=\"cuda_kernels\">\n";
  int found = 0, failed = 0;
  for (const auto& [name, run] : testing::Cases()) {
    if (argc > 1 && name.find(argv[1]) == std::string::npos) continue;
    const bool fails = has_device && !testing::Passes(run);
    ++found;
    failed += fails;
    std::printf("%s: %s\n",
                !has_device ? "skipped, no GPU"
                : fails     ? "FAILED"
                            : "passed",
                name.c_str());
    std::fflush(stdout);
    report << "<testcase name=\"" << name << "\">"
           << (!has_device ? "<skipped/>"
               : fails     ? "<failure/>"
                           : "")
           << "</testcase>\n";
  }
  report << "</testsuite></testsuites>\n";
  if (found == 0) std::printf("No case has such a name.\n");
  return found > 0 && failed == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
