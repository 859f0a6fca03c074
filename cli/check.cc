#include "cli/check.h"

#include <algorithm>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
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

// Holds a block and a recurrent state of the largest models. No step runs, so it is never touched.
constexpr int64_t kKvCacheBytes = 256 << 20;

std::string Line(std::string_view name, std::string_view value) {
  return absl::StrFormat("%-12s%s\n", name, value);
}

std::string ClassifierLines(const ClassifierConfig& config, bool of_tokens) {
  constexpr size_t kMaxShownLabels = 20;
  const size_t count = config.labels.size();
  const std::span<const std::string> shown(config.labels.data(), std::min(count, kMaxShownLabels));
  std::string text = absl::StrCat(
      Line("task", absl::StrCat("classifies ", of_tokens ? "tokens" : "sequences", " (",
                                NameOf(config.problem_type), "), at /classify")),
      Line("labels", absl::StrCat(count, ": ", absl::Utf8SafeCHexEscape(absl::StrJoin(shown, ", ")),
                                  count > shown.size() ? ", ..." : "")));
  if (of_tokens) return text;
  return text + Line("reads", config.pad_token ? absl::StrCat("the last token that is not the pad "
                                                              "token, ",
                                                              *config.pad_token)
                                               : "the last token");
}

std::string EmbeddingLines(const absl::StatusOr<EmbeddingConfig>& found, int32_t hidden_size) {
  const std::string task = Line("task", "embeds, at /v1/embeddings");
  if (!found.ok()) return task + Line("pooling", absl::StrCat("no: ", found.status().message()));
  const EmbeddingConfig& config = *found;
  std::string text =
      task + Line("pooling", absl::StrCat(config.takes_mean ? "mean" : "last token",
                                          config.normalizes ? ", normalized, " : ", ",
                                          std::min(config.dimensions, hidden_size), " dimensions"));
  const bool is_text = config.form == EmbeddingConfig::Form::kText;
  std::string input = is_text ? "the text" : "a chat with the text as the user's message";
  if (config.max_tokens != INT32_MAX) {
    absl::StrAppend(&input, is_text ? ", cut to " : ", of at most ", config.max_tokens, " tokens");
  }
  text += Line("input", input);
  for (const auto& [name, prompt] : config.prompts) {
    if (prompt.empty()) continue;
    text += Line("prompt", absl::StrCat(Printable(name), ": ", InQuotes(prompt),
                                        prompt == config.default_prompt ? " (default)" : ""));
  }
  return text;
}

std::string TaskLines(const AdapterVersion& version, const ModelInfo& model,
                      const ModelText& base) {
  const AdapterText& own = AdapterTexts::Of(version);
  const AdapterTask task = version.info.task;
  if (own.classifier) return ClassifierLines(*own.classifier, task == AdapterTask::kClassifyTokens);
  if (own.embedding) return EmbeddingLines(*own.embedding, model.hidden_size);
  if (task == AdapterTask::kEmbed) return EmbeddingLines(base.embedding, model.hidden_size);
  return Line("task", "generates");
}

std::string Report(const AdapterRef& version, const ModelInfo& model, const ModelText& base) {
  const AdapterInfo& info = version->info;
  std::string text;
  const auto line = [&text](std::string_view name, std::string_view value) {
    text += Line(name, value);
  };
  line("loads", absl::StrCat("yes, on ", model.architecture, " in ", model.dtype));
  if (!info.other_base_model.empty()) {
    line("base", absl::StrCat("trained on ", Printable(info.other_base_model),
                              ", which by its name is another model than this one"));
  }
  text += TaskLines(*version, model, base);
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

// Prints a verdict on each adapter as soon as it is known, and fails if any does not load.
absl::Status ReportOnEach(std::span<const std::string_view> adapters,
                          absl::FunctionRef<absl::StatusOr<std::string>(size_t)> report_on) {
  int failures = 0;
  for (size_t i = 0; i < adapters.size(); ++i) {
    const absl::StatusOr<std::string> report = report_on(i);
    failures += !report.ok();
    const std::string verdict =
        report.value_or(Line("loads", absl::StrCat("no: ", report.status().message())));
    RETURN_IF_ERROR(Print(
        EscapeControls(absl::StrCat(i > 0 ? "\n" : "", Line("adapter", adapters[i]), verdict))));
  }
  if (failures == 0) return absl::OkStatus();
  return Invalid(failures, " of ", adapters.size(), " adapters failed");
}

absl::Status Check(const Invocation& invocation) {
  const std::span<const std::string_view> operands = invocation.operands;
  if (absl::GetFlag(FLAGS_model).empty()) return Invalid("--model is required");
  if (operands.empty()) return Invalid("name the adapter: a folder, or a Hugging Face hub id");
  ASSIGN_OR_RETURN(const ExpertLayout expert_layout, ExpertLayoutFromFlag());
  ConfigureLog(LogOptions());
  std::vector<absl::StatusOr<std::filesystem::path>> folders;
  folders.reserve(operands.size());
  for (const std::string_view adapter : operands) {
    folders.push_back(FindAdapterFolder(std::string(adapter)));
  }
  if (folders.size() == 1) RETURN_IF_ERROR(folders.front().status());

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
  AdapterStore store(*executor, {.read_attachment = [&](const auto&... arguments) {
    return texts.Read(arguments...);
  }});
  const auto report_on = [&](size_t i) -> absl::StatusOr<std::string> {
    RETURN_IF_ERROR(folders[i].status());
    ASSIGN_OR_RETURN(
        const AdapterRef version,
        store.Read(std::string(operands[i]), {*folders[i], "", expert_layout}, INT64_MAX));
    return Report(version, executor->info(), text);
  };
  if (operands.size() > 1) return ReportOnEach(operands, report_on);
  ASSIGN_OR_RETURN(const std::string report, report_on(0));
  return Print(EscapeControls(report));
}

}  // namespace

Subcommand CheckSubcommand() {
  return {
      .name = "check",
      .usage = "--model=DIR_OR_HUB_ID [flags] ADAPTER...",
      .summary = "Says whether an adapter loads, what it changes and what it costs, or why not.",
      .flags = FlagList(FLAGS_model, FLAGS_revision, FLAGS_dtype, FLAGS_expert_lora_layout,
                        FLAGS_random_weights, FLAGS_quantize, FLAGS_calibration_text,
                        FLAGS_original_model),
      .max_operands = SIZE_MAX,
      .run = Check,
  };
}

}  // namespace loraplex
