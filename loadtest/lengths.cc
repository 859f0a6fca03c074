#include "loadtest/lengths.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/printable.h"
#include "common/status_macros.h"

namespace loraplex {

Lengths::Lengths(int fixed) : mean_(fixed), stated_longest_(fixed), text_(absl::StrCat(fixed)) {}

absl::StatusOr<Lengths> Lengths::Parse(std::string_view text) {
  const auto bad = [text] {
    return Invalid(
        "must be N, uniform:MIN,MAX, normal:MEAN,SD[,MAX], lognormal:MEAN,SD[,MAX] or "
        "exponential:MEAN[,MAX], in whole numbers from 1 to ",
        kMaxWorkloadCount, ", not ", InQuotes(text));
  };
  const size_t colon = text.find(':');
  const std::string_view name = colon == std::string_view::npos ? "" : text.substr(0, colon);
  std::vector<int> numbers;
  for (std::string_view part : absl::StrSplit(name.empty() ? text : text.substr(colon + 1), ',')) {
    int& number = numbers.emplace_back();
    if (!absl::SimpleAtoi(part, &number) || number < 1 || number > kMaxWorkloadCount) return bad();
  }

  Lengths lengths(numbers[0]);
  if (name.empty() && numbers.size() == 1) return lengths;
  lengths.text_ = text;
  size_t before_most = 1;
  if (name == "uniform" && numbers.size() == 2) {
    lengths.shape_ = Shape::kUniform;
    lengths.least_ = numbers[0];
    lengths.mean_ = (numbers[0] + numbers[1]) / 2.0;
  } else if ((name == "normal" || name == "lognormal") && numbers.size() >= 2) {
    lengths.shape_ = name == "normal" ? Shape::kNormal : Shape::kLognormal;
    lengths.deviation_ = numbers[1];
    before_most = 2;
  } else if (name == "exponential") {
    lengths.shape_ = Shape::kExponential;
  } else {
    return bad();
  }
  if (numbers.size() > before_most + 1) return bad();
  if (numbers.size() > before_most) {
    if (numbers.back() < numbers[0]) return Invalid("MAX is below ", numbers[0], " in ", text);
    lengths.most_ = lengths.stated_longest_ = numbers.back();
  }
  return lengths;
}

int Lengths::Draw(std::mt19937_64& random) const {
  double length = mean_;
  switch (shape_) {
    case Shape::kFixed:
      break;
    case Shape::kUniform:
      return std::uniform_int_distribution<int>(least_, most_)(random);
    case Shape::kNormal:
      length = std::normal_distribution<double>(mean_, deviation_)(random);
      break;
    case Shape::kLognormal: {
      const double variance = std::log1p(deviation_ * deviation_ / (mean_ * mean_));
      length = std::lognormal_distribution<double>(std::log(mean_) - variance / 2,
                                                   std::sqrt(variance))(random);
      break;
    }
    case Shape::kExponential:
      length = std::exponential_distribution<double>(1 / mean_)(random);
      break;
  }
  return static_cast<int>(std::clamp<double>(std::round(length), least_, most_));
}

}  // namespace loraplex
