#ifndef LORAPLEX_LOADTEST_LENGTHS_H_
#define LORAPLEX_LOADTEST_LENGTHS_H_

#include <random>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace loraplex {

// The limit of each count in a workload.
inline constexpr int kMaxWorkloadCount = 1'000'000;

// A distribution of lengths in tokens.
class Lengths {
 public:
  Lengths() : Lengths(1) {}
  explicit Lengths(int fixed);

  // "N", "uniform:MIN,MAX", "normal:MEAN,SD", "lognormal:MEAN,SD" or "exponential:MEAN". The last
  // three take a further ",MAX".
  static absl::StatusOr<Lengths> Parse(std::string_view text);

  // A draw outside 1 to MAX becomes the nearer of the two.
  int Draw(std::mt19937_64& random) const;

  // As stated, so before any cut.
  double mean() const { return mean_; }
  // The longest that was asked for in so many words: N or MAX, and otherwise the mean.
  int stated_longest() const { return stated_longest_; }
  // What Parse takes.
  const std::string& text() const { return text_; }

 private:
  enum class Shape { kFixed, kUniform, kNormal, kLognormal, kExponential };

  Shape shape_ = Shape::kFixed;
  double mean_;
  double deviation_ = 0;
  int least_ = 1;
  int most_ = kMaxWorkloadCount;
  int stated_longest_;
  std::string text_;
};

}  // namespace loraplex

#endif  // LORAPLEX_LOADTEST_LENGTHS_H_
