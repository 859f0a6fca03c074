#include "server/ops/log.h"

#include <cstdio>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"
#include "absl/time/time.h"
#include "common/printable.h"
#include "common/standard_error.h"
#include "common/status_macros.h"
#include "nlohmann/json.hpp"
#include "spdlog/details/os.h"
#include "spdlog/formatter.h"
#include "spdlog/sinks/base_sink.h"
#include "spdlog/spdlog.h"

namespace loraplex {
namespace {

bool writes_json = false;
// Of the line that this thread is logging. spdlog formats a line on its caller's thread.
thread_local std::span<const LogField> current_fields;

template <typename Value>
Value InJson(Value value) {
  return value;
}

nlohmann::ordered_json InJson(const LogTable* table);

void AddMembers(std::span<const LogField> fields, nlohmann::ordered_json& object) {
  for (const LogField& field : fields) {
    std::visit([&](auto value) { object[field.name] = InJson(value); }, field.value);
  }
}

nlohmann::ordered_json InJson(const LogTable* table) {
  nlohmann::ordered_json rows = nlohmann::ordered_json::array();
  for (const std::vector<LogField>& row : *table) AddMembers(row, rows.emplace_back());
  return rows;
}

std::string Dump(const nlohmann::ordered_json& json) {
  return json.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
}

template <typename Value>
Value InText(Value value) {
  return value;
}

std::string InText(std::string_view text) {
  return absl::StrReplaceAll(absl::CHexEscape(text), {{" ", "\\x20"}});
}

std::string InText(const LogTable* table) {
  return absl::StrReplaceAll(Dump(InJson(table)), {{" ", "\\u0020"}});
}

class JsonFormatter final : public spdlog::formatter {
 public:
  void format(const spdlog::details::log_msg& record, spdlog::memory_buf_t& out) override {
    const spdlog::string_view_t level = spdlog::level::to_string_view(record.level);
    nlohmann::ordered_json line = {
        {"time", absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::FromChrono(record.time),
                                  absl::UTCTimeZone())},
        {"level", std::string_view(level.data(), level.size())},
        {"message", std::string_view(record.payload.data(), record.payload.size())},
    };
    AddMembers(current_fields, line);
    out.append(Dump(line));
    out.push_back('\n');
  }

  std::unique_ptr<formatter> clone() const override { return std::make_unique<JsonFormatter>(); }
};

class StandardErrorSink final : public spdlog::sinks::base_sink<std::mutex> {
  void sink_it_(const spdlog::details::log_msg& record) override {
    spdlog::memory_buf_t formatted;
    formatter_->format(record, formatted);
    std::string line(formatted.data(), formatted.size());
    if (colored_ && record.level >= spdlog::level::warn && !writes_json) {
      line.insert(record.color_range_end, "\x1b[m");
      line.insert(record.color_range_start,
                  record.level == spdlog::level::warn ? "\x1b[1;33m" : "\x1b[1;31m");
    }
    WriteStandardError(std::move(line));
  }

  void flush_() override {}

  const bool colored_ =
      spdlog::details::os::in_terminal(stderr) && spdlog::details::os::is_color_terminal();
};

// gRPC logs through Abseil.
class AbseilSink final : public absl::LogSink {
 public:
  void Send(const absl::LogEntry& entry) override {
    const absl::LogSeverity severity = entry.log_severity();
    spdlog::log(severity == absl::LogSeverity::kInfo      ? spdlog::level::debug
                : severity == absl::LogSeverity::kWarning ? spdlog::level::warn
                                                          : spdlog::level::err,
                "{}: {}", entry.source_basename(), Printable(entry.text_message(), 1000));
  }
};

spdlog::level::level_enum SeverityOf(LogLevel level) {
  if (level == LogLevel::kDebug) return spdlog::level::debug;
  if (level == LogLevel::kInfo) return spdlog::level::info;
  return level == LogLevel::kWarning ? spdlog::level::warn : spdlog::level::err;
}

absl::StatusOr<LogLevel> ParseLevel(std::string_view level) {
  if (level == "debug") return LogLevel::kDebug;
  if (level == "info") return LogLevel::kInfo;
  if (level == "warn" || level == "warning") return LogLevel::kWarning;
  if (level == "error") return LogLevel::kError;
  return Invalid("--log_level must be debug, info, warning or error, not ", InQuotes(level));
}

}  // namespace

absl::StatusOr<LogOptions> ParseLogOptions(std::string_view format, std::string_view level) {
  if (format != "text" && format != "json") {
    return Invalid("--log_format must be text or json, not ", InQuotes(format));
  }
  LogOptions options{.format = format == "json" ? LogFormat::kJson : LogFormat::kText};
  ASSIGN_OR_RETURN(options.level, ParseLevel(level));
  return options;
}

void ConfigureLog(const LogOptions& options) {
  GuardStandardError();
  spdlog::set_default_logger(
      std::make_shared<spdlog::logger>("loraplex", std::make_shared<StandardErrorSink>()));
  spdlog::set_pattern("%Y-%m-%d %H:%M:%S.%e %^%l%$ %v");
  spdlog::set_level(SeverityOf(options.level));
  writes_json = options.format == LogFormat::kJson;
  if (writes_json) spdlog::set_formatter(std::make_unique<JsonFormatter>());

  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  // Never freed: gRPC's threads run until the process ends.
  absl::AddLogSink(new AbseilSink);
}

void LogWithFields(LogLevel level, std::string_view message, std::span<const LogField> fields) {
  const auto severity = SeverityOf(level);
  if (!spdlog::should_log(severity)) return;
  std::string text(message);
  for (const LogField& field : writes_json ? fields.first(0) : fields) {
    std::visit([&](auto value) { absl::StrAppend(&text, " ", field.name, "=", InText(value)); },
               field.value);
  }
  current_fields = fields;
  spdlog::log(severity, "{}", text);
  current_fields = {};
}

}  // namespace loraplex
