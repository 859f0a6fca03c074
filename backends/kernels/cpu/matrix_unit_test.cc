// These tests run on any CPU. //backends/kernels:kernels_test has those of whole operations, for
// the units that the CPU has.

#include "backends/kernels/cpu/matrix_unit.h"

#include <bit>
#include <fstream>
#include <random>
#include <string>
#include <vector>

#include "backends/kernels/cpu/tile_model.h"
#include "gtest/gtest.h"

namespace loraplex::cpu {
namespace {

// Returns whether Linux lists `word` for the first CPU, as a feature or as the vendor.
bool CpuInfoHas(const std::string& word) {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line) && !line.empty();) {
    if ((line + " ").find(" " + word + " ") != std::string::npos) return true;
  }
  return false;
}

TEST(MatrixUnitTest, OpensWhatLinuxLists) {
  const bool pairs = CpuInfoHas("avx512_bf16") && CpuInfoHas("avx512_vbmi2");
  EXPECT_EQ(OpenMatrixUnit("avx512_bf16").ok(), pairs);
  EXPECT_EQ(OpenMatrixUnit("amx").ok(), pairs && CpuInfoHas("amx_bf16") && CpuInfoHas("amx_int8"));
  EXPECT_FALSE(OpenMatrixUnit("none").value().pairs);
  EXPECT_FALSE(OpenMatrixUnit("").ok());
  EXPECT_EQ(MatrixUnitInUse().name, pairs && CpuInfoHas("AuthenticAMD") ? "avx512_bf16" : "none");
  EXPECT_EQ(OpenMatrixUnit("auto").value().name, MatrixUnitInUse().name);
}

// A Words is a matrix of small integers, and the same as a TileProduct's words.
struct Words {
  std::vector<int> values;
  std::vector<uint32_t> words;
};

Words RandomWords(int64_t count, bool bytes, int least, std::mt19937& random) {
  const int each = bytes ? 4 : 2;
  Words drawn{.words = std::vector<uint32_t>(count)};
  for (int64_t i = 0; i < count * each; ++i) {
    const int value = drawn.values.emplace_back(least + static_cast<int>(random() % 256));
    const uint32_t bits =
        bytes ? value & 0xff : std::bit_cast<uint32_t>(static_cast<float>(value)) >> 16;
    drawn.words[i / each] |= bits << (i % each * 32 / each);
  }
  return drawn;
}

// Integers of eight bits are exact in bfloat16, and these sums of their products are in float32.
void ExpectExactProduct(TileLoop loop, bool bytes, int64_t rows, int64_t depth) {
  constexpr int64_t kPanels = 2, kColumns = 32 * kPanels, kSumsRow = kColumns + 3;
  constexpr uint32_t kUntouched = 0xdeadbeef;
  const int64_t room = (rows + 15) / 16 * 16, x_row = depth + 5, panel = 32 * depth + 7;
  const int64_t each = bytes ? 4 : 2;
  std::mt19937 random(rows);
  Words x = RandomWords(room * x_row, bytes, 0, random);
  // As bfloat16, the rows that only fill a tile are NaN.
  std::fill(x.words.begin() + rows * x_row, x.words.end(), ~0u);
  const Words w = RandomWords(kPanels * panel, bytes, -128, random);
  std::vector<uint32_t> sums((room + 1) * kSumsRow, kUntouched);
  loop({bytes, rows, depth, kPanels, x.words.data(), 4 * x_row, w.words.data(), 4 * panel,
        sums.data(), 4 * kSumsRow});

  for (int64_t i = 0; i < std::ssize(sums); ++i) {
    const int64_t row = i / kSumsRow, column = i % kSumsRow;
    if (row >= room || column >= kColumns) {
      ASSERT_EQ(sums[i], kUntouched) << row << ", " << column;
    } else if (row < rows) {
      int32_t sum = 0;
      for (int64_t k = 0; k < depth * each; ++k) {
        const int64_t word = column / 32 * panel + k / each * 32 + column % 32;
        sum += x.values[row * x_row * each + k] * w.values[word * each + k % each];
      }
      const auto as_float = std::bit_cast<uint32_t>(static_cast<float>(sum));
      ASSERT_EQ(sums[i], bytes ? static_cast<uint32_t>(sum) : as_float) << row << ", " << column;
    }
  }
}

void ExpectExactProducts(TileLoop loop) {
  for (const bool bytes : {false, true}) {
    for (const int64_t rows : {1, 16, 17, 32, 33, 48, 49}) {
      SCOPED_TRACE(testing::Message() << "bytes " << bytes << ", rows " << rows);
      ExpectExactProduct(loop, bytes, rows, 16 * (1 + rows % 3));
    }
  }
}

TEST(TileLoopTest, IsExactOnTheModel) { ExpectExactProducts(MultiplyOnTileModel); }

TEST(TileLoopTest, IsExactOnAmx) {
  const absl::StatusOr<MatrixUnit> amx = OpenMatrixUnit("amx");
  if (!amx.ok()) GTEST_SKIP() << amx.status().message();
  ExpectExactProducts(amx->tiles);
}

}  // namespace
}  // namespace loraplex::cpu
