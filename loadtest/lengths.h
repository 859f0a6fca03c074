#ifndef LORAPLEX_LOADTEST_LENGTHS_H_
#define LORAPLEX_LOADTEST_LENGTHS_H_

#include <random>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace loraplex {

// No count in a workload, be it of tokens, requests or adapters, may exceed this.
inline constexpr int kMaxWorkloadCount = 1'000'000;

// A distribution of lengths in tokens.
class Lengths {
 public:
  Lengths() : Lengths(1) {}
  explicit Lengths(int fixed);

  // Parses "N", "uniform:MIN,MAX", "normal:MEAN,SD", "lognormal:MEAN,SD" or "exponential:MEAN". The
  // last three may be followed by ",MAX".
  static absl::StatusOr<Lengths> Parse(std::string_view text);

  // Draws a length. A draw below 1 becomes 1, and a draw above MAX becomes MAX.
  int Draw(std::mt19937_64& random) const;

  // Returns the mean as it was stated, which ignores that draws are clamped.
  double mean() const { return mean_; }
  // Returns the longest length that the text states: N or MAX if it has one, and otherwise the
  // mean.
  int stated_longest() const { return stated_longest_; }
  // Returns the distribution in the form that Parse() takes.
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
