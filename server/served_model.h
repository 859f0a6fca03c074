#ifndef LORAPLEX_SERVER_SERVED_MODEL_H_
#define LORAPLEX_SERVER_SERVED_MODEL_H_

#include <algorithm>
#include <cstddef>
#include <memory>
#include <string>
#include <utility>

#include "engine/adapter_registry.h"
#include "engine/engine.h"
#include "engine/executor.h"
#include "engine/worker_pool.h"
#include "server/adapter_tokenizers.h"
#include "server/queue_limit.h"
#include "server/server_options.h"
#include "server/text/tokenizer.h"

namespace loraplex {

// A loaded model and what its calls share. Every call must have finished before it is destroyed.
// Each member uses only those above it.
struct ServedModel {
  ServedModel(const ServerOptions& options, std::unique_ptr<Executor> loaded_executor,
              ModelText text, EngineOptions engine_options)
      : name(options.model_name),
        served_name(options.served_model_name.empty() ? name : options.served_model_name),
        adapter_cache_bytes(std::max(options.adapter_cache_bytes,
                                     std::min(loaded_executor->info().adapter_device_bytes,
                                              options.most_adapter_cache_bytes))),
        executor(std::move(loaded_executor)),
        tokenizer(std::move(text.tokenizer)),
        chat_template(std::move(text.chat_template)),
        adapter_tokenizers(tokenizer, std::move(text.folder)),
        queue(options.max_queued_prompts, "prompts (--max_queued_prompts)"),
        adapters(*executor,
                 {options.adapter_dir, options.expert_layout, options.resolve_hub_id,
                  [this](const auto& folder) { return adapter_tokenizers.Read(folder); }},
                 adapter_cache_bytes),
        engine(*executor, std::move(engine_options)) {}

  // Where to check and tokenize a request, so that a long one holds up no short one.
  WorkerPool& InputWorkers(size_t request_bytes) {
    constexpr size_t kShortRequestBytes = 64 << 10;
    return request_bytes <= kShortRequestBytes ? short_input_workers : long_input_workers;
  }

  const std::string name;
  const std::string served_name;
  const int64_t adapter_cache_bytes;
  const std::unique_ptr<Executor> executor;
  // May be null.
  const std::shared_ptr<const Tokenizer> tokenizer;
  const FoundTemplate chat_template;
  AdapterTokenizers adapter_tokenizers;
  QueueLimit queue;
  AdapterRegistry adapters;
  Engine engine;
  // Turn tokens into text and hand it to the transport. Nothing slow runs here.
  WorkerPool output_workers{2};
  WorkerPool short_input_workers{2};
  WorkerPool long_input_workers{2};
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_SERVED_MODEL_H_
