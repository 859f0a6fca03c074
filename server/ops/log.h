#ifndef LORAPLEX_SERVER_OPS_LOG_H_
#define LORAPLEX_SERVER_OPS_LOG_H_

#include <cstdint>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"

namespace loraplex {

enum class LogFormat { kText, kJson };
enum class LogLevel { kDebug, kInfo, kWarning, kError };

struct LogOptions {
  LogFormat format = LogFormat::kText;
  // Lines below this level are dropped.
  LogLevel level = LogLevel::kInfo;
};

// Parses the values of --log_format and --log_level. An error names the flag.
absl::StatusOr<LogOptions> ParseLogOptions(std::string_view format, std::string_view level);

// Makes spdlog's default logger write to stderr as `options` say, and sends gRPC's own log there
// too. Logging then never waits for the reader of stderr, as common/standard_error.h describes.
// Call it once, before any thread starts.
void ConfigureLog(const LogOptions& options);

struct LogField;

// A table is a list of rows, whose fields may not be tables. Both formats write it as a JSON array
// of objects, without spaces.
using LogTable = std::vector<std::vector<LogField>>;

struct LogField {
  std::string_view name;
  std::variant<std::string_view, int64_t, double, const LogTable*> value;
};

// Logs `message` with named values. In the text format the fields follow the message as name=value,
// and strings are escaped as in C, their spaces too. In JSON the fields are members of the line's
// object.
void LogWithFields(LogLevel level, std::string_view message, std::span<const LogField> fields);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_LOG_H_
