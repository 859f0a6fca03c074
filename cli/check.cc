#include "cli/check.h"

#include <filesystem>
#include <memory>
#include <string>
#include <system_error>

#include "absl/flags/flag.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "backends/hub/resolve_model.h"
#include "backends/parallel/create_executor.h"
#include "cli/enum_flag.h"
#include "cli/executor_flags.h"
#include "cli/model_flags.h"
#include "cli/quantization_flags.h"
#include "cli/shared_flags.h"
#include "cli/terminal.h"
#include "common/printable.h"
#include "common/status_macros.h"
#include "engine/adapters/adapter_mix.h"
#include "engine/adapters/adapter_store.h"
#include "server/ops/log.h"
#include "server/text/model_text.h"

namespace loraplex {
namespace {

// Holds a block of the largest models. No step runs, so it is never touched.
constexpr int64_t kKvCacheBytes = 256 << 20;

absl::StatusOr<std::filesystem::path> FindAdapterFolder(const std::string& adapter) {
  std::error_code error;
  if (std::filesystem::is_directory(adapter, error))
    return std::filesystem::absolute(adapter, error);
  if (std::filesystem::exists(adapter, error)) {
    return Invalid(Quoted(adapter), " is a file; name the folder that holds adapter_config.json");
  }
  absl::StatusOr<std::filesystem::path> snapshot =
      ResolveHubAdapter(adapter, "", /*allow_stale=*/true);
  RETURN_IF_ERROR(WithContext(snapshot.status(), "no such folder, and as a hub id"));
  return snapshot;
}

std::string Report(const AdapterRef& version, const ModelInfo& model) {
  const AdapterInfo& info = version->info;
  std::string text;
  const auto line = [&text](std::string_view name, std::string_view value) {
    absl::StrAppendFormat(&text, "%-12s%s\n", name, value);
  };
  line("loads", absl::StrCat("yes, on ", model.architecture, " in ", model.dtype));
  if (!info.other_base_model.empty()) {
    line("base", absl::StrCat("trained on ", Printable(info.other_base_model),
                              ", which by its name is another model than this one"));
  }
  line("digest", info.digest);
  line("rank", absl::StrCat(info.max_rank));
  line("memory", absl::StrFormat("%d bytes (%.1f%% of the model's weights)", info.bytes,
                                 100.0 * info.bytes / model.weight_bytes));
  for (const std::string& change : info.changes) {
    line(&change == &info.changes.front() ? "changes" : "", change);
  }
  if (const int32_t size = VocabSize({{version}}, model); size != model.vocab_size) {
    line("vocabulary", absl::StrCat(size, " tokens; the model has ", model.vocab_size));
  }
  const AdapterText& own = AdapterTexts::Of(*version);
  if (own.tokenizer) line("tokenizer", "has one of its own");
  if (!own.generation.end_tokens.empty()) {
    line("ends at", absl::StrJoin(own.generation.end_tokens, " "));
  }
  if (!own.chat_template.ok()) {
    line("chat", absl::StrCat("no: ", own.chat_template.status().message()));
  } else if (*own.chat_template) {
    line("chat", "has a template of its own");
  }
  if (!info.invocation_tokens.empty()) {
    line("invoked by", absl::StrJoin(info.invocation_tokens, " "));
  }
  line("in a mix", info.not_mixable.empty() ? "yes" : "no: " + info.not_mixable);
  return text;
}

absl::Status Check(std::span<const std::string_view> operands) {
  if (absl::GetFlag(FLAGS_model).empty()) return Invalid("--model is required");
  if (operands.empty()) return Invalid("name the adapter: a folder, or a Hugging Face hub id");
  ASSIGN_OR_RETURN(const ExpertLayout expert_layout, ExpertLayoutFromFlag());
  ConfigureLog(LogOptions());
  const std::string adapter(operands.front());
  ASSIGN_OR_RETURN(const std::filesystem::path folder, FindAdapterFolder(adapter));

  ExecutorOptions options{.random_weights = absl::GetFlag(FLAGS_random_weights),
                          // A GPU may be full of the server that the adapter is meant for.
                          .device = DeviceChoice::kCpu,
                          .kv_cache_bytes = kKvCacheBytes};
  ASSIGN_OR_RETURN(options.dtype, ReadEnumFlag(FLAGS_dtype, kDtypeSpellings));
  ASSIGN_OR_RETURN(options.model_folder, FindModelFolder());
  RETURN_IF_ERROR(ReadQuantizationFlags(options));
  ASSIGN_OR_RETURN(auto tokenizer, LoadTokenizer(options.model_folder));
  ASSIGN_OR_RETURN(const std::unique_ptr<Executor> executor, CreateExecutor(options));

  // The server's own way of reading, so that the verdict and the digest are the server's.
  ASSIGN_OR_RETURN(const ModelText text, ReadModelText(options.model_folder, std::move(tokenizer)));
  AdapterTexts texts(text);
  AdapterStore store(*executor, {.read_attachment = [&](const std::filesystem::path& path) {
    return texts.Read(path);
  }});
  ASSIGN_OR_RETURN(const AdapterRef version,
                   store.Read(adapter, {folder, "", expert_layout}, INT64_MAX));
  return Print(EscapeControls(Report(version, executor->info())));
}

}  // namespace

Subcommand CheckSubcommand() {
  return {
      .name = "check",
      .usage = "--model=DIR_OR_HUB_ID [flags] ADAPTER",
      .summary = "Says whether an adapter loads, what it changes and what it costs, or why not.",
      .flags = FlagList(FLAGS_model, FLAGS_revision, FLAGS_dtype, FLAGS_expert_lora_layout,
                        FLAGS_random_weights, FLAGS_quantize, FLAGS_calibration_text,
                        FLAGS_original_model),
      .max_operands = 1,
      .run = Check,
  };
}

}  // namespace loraplex
