#ifndef LORAPLEX_SERVER_HTTP_BLOCK_WRITER_H_
#define LORAPLEX_SERVER_HTTP_BLOCK_WRITER_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/ordered_json.h"
#include "server/http/answer_writer.h"
#include "server/http/collector.h"
#include "server/http/openai_request.h"

namespace loraplex {

// The base of the writers whose API gives one answer as a list of blocks: stretches of reasoning or
// text, and calls. It divides the outputs into blocks, and for a stream it tells the subclass when
// each one opens, grows and closes.
class BlockWriter : public AnswerWriter {
 public:
  // `completion` and `prompts` must outlive the writer.
  BlockWriter(const Completion& completion, const std::vector<PromptTokens>& prompts,
              std::string_view request_id)
      : completion_(completion), prompts_(prompts), request_id_(request_id) {}

  std::string Add(const v1::GenerateStreamResponse& message) final;
  std::string LastEvents(const absl::Status& outcome) final;
  std::string Whole() final { return DumpOrderedJson(Answer()); }
  bool keeps_outputs() const final { return true; }

 protected:
  enum class Kind { kReasoning, kText, kCall };

  struct Block {
    Kind kind;
    size_t index;
    // For a call, the text is its arguments.
    std::string text;
    std::string call_id;
    std::string name;
  };

  // Returns the whole answer, once every output has been added.
  virtual OrderedJson Answer() const = 0;

  // These send a stream's events with Send(). A block opens without text.
  virtual void OnStart() = 0;
  virtual void OnOpen(const Block& block) = 0;
  virtual void OnText(const Block& block, std::string_view text) = 0;
  virtual void OnClose(const Block& block) = 0;
  virtual void OnEnd() = 0;
  virtual void OnError(const absl::Status& error) = 0;

  // Sends an event of `type`, whose data is `members` after the type.
  void Send(std::string_view type, OrderedJson members);

  const Completion& completion() const { return completion_; }
  const std::string& request_id() const { return request_id_; }
  int64_t prompt_tokens() const { return std::ssize(prompts_.front().ids); }
  const std::vector<Block>& blocks() const { return blocks_; }
  // Returns the last output, which says how the answer ended. Until then it is empty.
  const v1::Output& ending() const { return ending_; }

 private:
  void Write(Block block, std::string_view text);

  const Completion& completion_;
  const std::vector<PromptTokens>& prompts_;
  const std::string request_id_;
  bool started_ = false;
  std::vector<Block> blocks_;
  v1::Output ending_;
  std::string events_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_BLOCK_WRITER_H_
