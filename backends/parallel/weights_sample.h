#ifndef LORAPLEX_BACKENDS_PARALLEL_WEIGHTS_SAMPLE_H_
#define LORAPLEX_BACKENDS_PARALLEL_WEIGHTS_SAMPLE_H_

#include <filesystem>
#include <string>

namespace loraplex {

// Returns a digest of a few values from each tensor of a model, or from about 2,000 tensors of one
// that has more. It tells a fine-tune or another revision from its base without reading either, and
// does not depend on how the tensors are spread over files. It is empty if they cannot be read,
// which loading them will explain.
std::string SampleWeights(const std::filesystem::path& folder);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PARALLEL_WEIGHTS_SAMPLE_H_
