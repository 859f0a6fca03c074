#ifndef LORAPLEX_BACKENDS_PEFT_MODULE_READER_H_
#define LORAPLEX_BACKENDS_PEFT_MODULE_READER_H_

#include <cstdint>
#include <optional>
#include <string>

#include "backends/peft/base_modules.h"
#include "backends/peft/module_changes.h"
#include "backends/peft/peft_config.h"
#include "backends/peft/peft_tensors.h"

namespace loraplex {

// A ModuleReader turns the tensors of ordinary modules into changes to the base's. One reader
// serves one file.
class ModuleReader {
 public:
  // The adapter's vocabulary has `tokens` tokens. All arguments must outlive the reader.
  ModuleReader(const PeftConfig& config, const BaseModules& base, int64_t tokens,
               DigestingReader& reader)
      : config_(config), base_(base), names_(base.names), tokens_(tokens), reader_(reader) {}

  // Returns one change. `path` is as the adapter spells it.
  absl::StatusOr<ModuleChanges> Read(const std::string& path, const ModuleTensors& tensors);

  // Returns the table that the file holds in place of a tied base's one, if any.
  const at::Tensor& shared_table() const { return shared_table_; }

 private:
  // Returns the canonical name of what the tensors change.
  std::string NameOf(const std::string& path, const ModuleTensors& tensors) const;
  // Returns the rows of a module that one of its parts stands for, if `name` is that of a part.
  std::optional<MatrixSlice> FindPart(const std::string& name) const;
  absl::StatusOr<bool> IsTargeted(const std::string& path) const;

  absl::StatusOr<ModuleChange> ReadPart(const std::string& path, const std::string& name,
                                        const ModuleTensors& tensors);
  absl::StatusOr<ModuleChange> ReadVector(const Module& module, const ModuleTensors& tensors);
  absl::StatusOr<ModuleChange> ReadMatrix(const std::string& path, const std::string& name,
                                          Module module, const ModuleTensors& tensors);
  absl::Status ReadPair(const std::string& path, const Module& module, const ModuleTensors& tensors,
                        ModuleChange& change);
  absl::Status ReadWeight(const std::string& path, const Module& module,
                          const ModuleTensors& tensors, ModuleChange& change);
  absl::Status ReadTokens(const std::string& path, const Module& module, const StoredTensor& rows,
                          ModuleChange& change);

  const PeftConfig& config_;
  const BaseModules& base_;
  const ModuleNames& names_;
  int64_t tokens_;
  DigestingReader& reader_;
  at::Tensor shared_table_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PEFT_MODULE_READER_H_
