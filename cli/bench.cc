#include "cli/bench.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <functional>
#include <memory>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/strings/str_format.h"
#include "backends/hub/resolve_model.h"
#include "backends/models/lora_targets.h"
#include "cli/bench_tenants.h"
#include "cli/shared_flags.h"
#include "cli/terminal.h"
#include "cli/workload_flags.h"
#include "common/status_macros.h"
#include "loadtest/benchmark.h"
#include "loadtest/grpc_target.h"
#include "loadtest/html_report.h"
#include "loadtest/openai_target.h"
#include "loadtest/report.h"
#include "loadtest/synthetic_adapters.h"

ABSL_FLAG(std::string, url, "",
          "Measures this OpenAI-compatible server, such as http://127.0.0.1:8000, instead of the "
          "one at --grpc_address. --model is then its base model's name; by default, it is asked.");
ABSL_FLAG(std::string, extra_body, "",
          "With --url: a JSON object to merge into every request. A null removes a field.");
ABSL_FLAG(std::string, adapter_body, "",
          "The same, for requests to adapters. The value \"{adapter}\" becomes the id, and "
          "\"{index}\" the number that ends it.");
ABSL_FLAG(double, timeout_seconds, 600, "A request fails if it has not ended after this long.");
ABSL_FLAG(bool, allow_speculation, false,
          "Lets a Loraplex server draft tokens. Use it only with a trace of real prompts, since "
          "answers to random ones repeat themselves.");
ABSL_FLAG(std::string, json_file, "", "Also saves the JSON object in this file.");
ABSL_FLAG(std::string, html, "",
          "Also writes a page of plots to this .html file. Given saved JSON files, it plots those "
          "and measures nothing.");
ABSL_FLAG(std::string, label, "", "Names the run, or its server, in the plots.");
ABSL_FLAG(std::string, write_adapters, "",
          "Instead of measuring, writes --num_adapters PEFT adapters with random weights for "
          "--model into this folder.");
ABSL_FLAG(int, adapter_rank, 16, "The rank of the adapters written.");
ABSL_FLAG(std::string, adapter_dtype, "bfloat16",
          "The dtype of the adapters written: float32, bfloat16 or float16.");

namespace loraplex {
namespace {

constexpr size_t kMaxSavedRuns = 256;
constexpr int kBarWidth = 20;

uint64_t SeedFromFlags() { return absl::GetFlag(FLAGS_seed).value_or(std::random_device()()); }

absl::Status WriteAdapters() {
  SyntheticAdapters adapters{
      .base_model = absl::GetFlag(FLAGS_model),
      .prefix = absl::GetFlag(FLAGS_adapter_prefix),
      .count = absl::GetFlag(FLAGS_num_adapters).value_or(0),
      .rank = absl::GetFlag(FLAGS_adapter_rank),
      .seed = SeedFromFlags(),
  };
  if (!absl::GetFlag(FLAGS_adapters).empty())
    return Invalid("--write_adapters takes --num_adapters, not --adapters");
  if (adapters.base_model.empty()) return Invalid("--write_adapters needs --model");
  ASSIGN_OR_RETURN(adapters.dtype, ParseAdapterDtype(absl::GetFlag(FLAGS_adapter_dtype)));
  ASSIGN_OR_RETURN(const std::filesystem::path model_folder,
                   ResolveModel(adapters.base_model, ModelFiles::kConfigOnly));
  ASSIGN_OR_RETURN(const std::vector<LoraTarget> targets, ProjectionsOf(model_folder));
  const std::string folder = absl::GetFlag(FLAGS_write_adapters);
  RETURN_IF_ERROR(WriteSyntheticAdapters(adapters, targets, folder));
  return Print(EscapeControls(absl::StrCat("Wrote ", AdapterName(adapters.prefix, 0), " to ",
                                           AdapterName(adapters.prefix, adapters.count - 1), " in ",
                                           folder, "\n")));
}

absl::StatusOr<std::unique_ptr<LoadTarget>> TargetFromFlags(std::span<const TenantLoad> tenants) {
  const double timeout_seconds = absl::GetFlag(FLAGS_timeout_seconds);
  if (!(timeout_seconds > 0 && timeout_seconds <= kMaxRepeatSeconds)) {
    return Invalid("--timeout_seconds must be above 0 and at most ", kMaxRepeatSeconds);
  }
  const BodyOptions body{.model = absl::GetFlag(FLAGS_model),
                         .extra_body = absl::GetFlag(FLAGS_extra_body),
                         .adapter_body = absl::GetFlag(FLAGS_adapter_body)};
  ASSIGN_OR_RETURN(ClientCredentials credentials, CredentialsFromFlags());
  // Asking the server about itself needs some key.
  for (const TenantLoad& tenant : tenants) {
    if (credentials.api_key.empty()) credentials.api_key = tenant.api_key;
  }
  const bool allow_speculation = absl::GetFlag(FLAGS_allow_speculation);
  if (!absl::GetFlag(FLAGS_url).empty()) {
    return NewOpenAiTarget({.url = absl::GetFlag(FLAGS_url),
                            .body = body,
                            .timeout_seconds = timeout_seconds,
                            .credentials = credentials,
                            .allow_speculation = allow_speculation});
  }
  if (!body.model.empty()) return Invalid("--model is for --write_adapters or --url");
  if (!body.extra_body.empty() || !body.adapter_body.empty()) {
    return Invalid("--extra_body and --adapter_body need --url");
  }
  return NewGrpcTarget(absl::GetFlag(FLAGS_grpc_address), credentials, timeout_seconds,
                       allow_speculation);
}

// So that a long run is not lost to a mistyped folder. It neither makes nor empties the file.
absl::Status CheckWritable(const std::filesystem::path& path) {
  if (path.empty()) return absl::OkStatus();
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) return Invalid(path.string(), " is a folder");
  const bool writable = access(path.c_str(), W_OK) == 0 ||
                        (errno == ENOENT && access((path.parent_path() / ".").c_str(), W_OK) == 0);
  return writable ? absl::OkStatus() : absl::ErrnoToStatus(errno, path.string());
}

absl::Status Save(const std::string& path, const absl::StatusOr<std::string>& text) {
  RETURN_IF_ERROR(text.status());
  std::ofstream file(path, std::ios::binary);
  if (file << *text) file.close();
  return file ? absl::OkStatus() : absl::ErrnoToStatus(errno == 0 ? EIO : errno, path);
}

void DrawProgress(const Progress& progress) {
  const int full = static_cast<int>(progress.share * kBarWidth);
  // Wrapping is off meanwhile, so that a narrow terminal cuts the line and does not scroll.
  absl::FPrintF(stderr,
                "\r\x1b[?7l%-9s [%-*s] %3.0f%%  %d answered, %d failed, %d open\x1b[K\x1b[?7h",
                progress.stage, kBarWidth, std::string(full, '#'), 100 * progress.share,
                progress.answered, progress.failed, progress.open);
}

absl::StatusOr<BenchmarkResult> Run(const std::function<void(const Progress&)>& on_progress) {
  const uint64_t seed = SeedFromFlags();
  ASSIGN_OR_RETURN(const std::vector<TenantLoad> tenants, TenantsFromFlags(seed));
  ASSIGN_OR_RETURN(const std::unique_ptr<LoadTarget> target, TargetFromFlags(tenants));
  if (!tenants.empty()) return RunTenants(tenants, *target, on_progress);
  ASSIGN_OR_RETURN(const Workload workload, WorkloadFromFlags(seed));
  return RunBenchmark(workload, *target, on_progress);
}

absl::StatusOr<BenchmarkResult> Measure() {
  if (isatty(STDERR_FILENO) == 0) return Run(nullptr);
  absl::StatusOr<BenchmarkResult> result = Run(DrawProgress);
  absl::FPrintF(stderr, "\r\x1b[K");
  return result;
}

absl::Status Bench(const Invocation& invocation) {
  const std::span<const std::string_view> saved_runs = invocation.operands;
  const std::string html = absl::GetFlag(FLAGS_html);
  const std::string json_file = absl::GetFlag(FLAGS_json_file);
  // `--html a.json b.json` must not overwrite a run.
  if (!html.empty() && !html.ends_with(".html")) return Invalid("--html must end in .html");
  if (!saved_runs.empty()) {
    if (html.empty())
      return Invalid("unexpected argument ", Quoted(saved_runs[0]), " without --html");
    return Save(html, HtmlReportOfFiles(saved_runs));
  }
  if (!absl::GetFlag(FLAGS_write_adapters).empty()) return WriteAdapters();

  RETURN_IF_ERROR(CheckWritable(html));
  RETURN_IF_ERROR(CheckWritable(json_file));
  ASSIGN_OR_RETURN(const BenchmarkResult result, Measure());
  const std::string json = JsonReport(result, absl::GetFlag(FLAGS_label));
  absl::Status status;
  if (!json_file.empty()) status.Update(Save(json_file, json));
  if (!html.empty()) status.Update(Save(html, HtmlReport(json)));
  status.Update(Print(absl::GetFlag(FLAGS_json) ? json : EscapeControls(TextReport(result))));
  return status;
}

}  // namespace

Subcommand BenchSubcommand() {
  std::vector<absl::CommandLineFlag*> flags = WorkloadFlags();
  flags.push_back(TenantFlag());
  for (absl::CommandLineFlag* flag : FlagList(
           FLAGS_seed, FLAGS_json, FLAGS_json_file, FLAGS_html, FLAGS_label, FLAGS_write_adapters,
           FLAGS_model, FLAGS_adapter_rank, FLAGS_adapter_dtype, FLAGS_timeout_seconds, FLAGS_url,
           FLAGS_extra_body, FLAGS_adapter_body, FLAGS_allow_speculation)) {
    flags.push_back(flag);
  }
  return {
      .name = "bench",
      .usage = "[flags] | --html=FILE RUN.json...",
      .summary = "Measures a server's throughput and latency, or writes adapters to do it with.",
      .flags = WithConnectionFlags(flags),
      .max_operands = kMaxSavedRuns,
      .run = Bench,
  };
}

}  // namespace loraplex
