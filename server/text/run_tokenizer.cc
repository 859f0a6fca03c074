// For tests/parity/test_auto_tokenizer.py: loads the tokenizer of the folder that is its argument,
// which need not hold a model, and answers each line of JSON on standard input with one line.
//   {"text": ...} gives its "ids"
//   {"ids": [...]} gives their "text", the text "without_special" tokens, and the same "streamed"
// A folder that is refused ends the program with the reason on standard error.

#include <iostream>
#include <string>
#include <vector>

#include "common/json_file.h"
#include "common/status_macros.h"
#include "server/text/output_decoder.h"
#include "server/text/tokenizer.h"

namespace loraplex {
namespace {

using nlohmann::json;

absl::StatusOr<json> Answer(const std::string& line, const Tokenizer& tokenizer) {
  ASSIGN_OR_RETURN(const json request, ParseJsonObject(line));
  if (request.contains("text")) {
    ASSIGN_OR_RETURN(const std::vector<int32_t> ids,
                     tokenizer.Encode(request.value("text", ""), /*add_special_tokens=*/true));
    return json{{"ids", ids}};
  }
  const std::vector<int32_t> ids = request.at("ids");
  OutputDecoder decoder(tokenizer, {}, /*starts_text=*/true);
  std::string streamed;
  for (const int32_t id : ids) streamed += decoder.Push(id);
  return json{{"text", tokenizer.Decode(ids, /*skip_special_tokens=*/false)},
              {"without_special", tokenizer.Decode(ids, /*skip_special_tokens=*/true)},
              {"streamed", streamed + decoder.Finish()}};
}

absl::Status Run(const char* folder) {
  ASSIGN_OR_RETURN(const auto tokenizer, Tokenizer::Load(folder));
  for (std::string line; std::getline(std::cin, line);) {
    ASSIGN_OR_RETURN(const json answer, Answer(line, *tokenizer));
    std::cout << answer << '\n' << std::flush;
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace loraplex

int main(int count, char** arguments) {
  std::ios::sync_with_stdio(false);
  const absl::Status status =
      count == 2 ? loraplex::Run(arguments[1]) : loraplex::Invalid("give one folder");
  std::cerr << status.message();
  return status.ok() ? 0 : 1;
}
