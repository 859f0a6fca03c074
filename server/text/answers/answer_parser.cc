#include "server/text/answers/answer_parser.h"

#include <algorithm>
#include <optional>
#include <tuple>

#include "server/text/answers/argument_types.h"
#include "server/text/answers/response_template.h"
#include "server/text/jinja/strings.h"
#include "server/text/unicode.h"

namespace loraplex {
namespace {

using Field = ResponseTemplate::Field;
using Kind = Pattern::Match::Kind;
using Part = ResponseTemplate::Part;

// An undecided match is tried again from its start. Beyond this length that is done only once the
// text has grown by a share of it, which keeps the sum linear.
constexpr size_t kShortMatchBytes = 32;
constexpr size_t kGrowthDivisor = 4;

// Reads {"function": {"name": ..., "arguments": ...}}, or the inner object alone.
std::optional<ToolCall> CallOf(const OrderedJson& value, const ParserSettings& settings) {
  const OrderedJson& function = value.contains("function") ? Member(value, "function") : value;
  const OrderedJson& name = Member(function, "name");
  if (!name.is_string() || name.get_ref<const std::string&>().empty()) return std::nullopt;
  OrderedJson arguments = Member(function, "arguments");
  if (arguments.is_string()) {
    auto parsed = ParseOrderedJson(arguments.get<std::string>(), DuplicateKeys::kLastWins);
    if (parsed.ok()) arguments = *std::move(parsed);
  }
  // With other members, the arguments may be under a wrong key.
  if (function.size() == 1) arguments = OrderedJson::object();
  if (!arguments.is_object()) return std::nullopt;
  ToolCall call{.name = name.get<std::string>()};
  const auto types = settings.argument_types.find(call.name);
  if (types != settings.argument_types.end()) types->second->Cast(arguments);
  call.arguments = DumpOrderedJson(arguments);
  return call;
}

}  // namespace

AnswerParser::AnswerParser(ParserSettings settings)
    : settings_(std::move(settings)),
      answer_(std::move(settings_.prefix)),
      prefix_end_(answer_.size()) {
  const std::vector<Field>& fields = settings_.response_template->fields;
  for (int index = 0; index < std::ssize(fields); ++index) {
    const Field& field = fields[index];
    if (field.part == Part::kCalls && !settings_.reads_calls) continue;
    if (field.part == Part::kReasoning && !settings_.reads_reasoning) continue;
    if (field.part == Part::kText) text_field_ = index;
    if (!field.open) current_ = implicit_ = index;
    if (field.open) watches_.push_back({index, /*opens=*/true});
    if (field.close) watches_.push_back({index, /*opens=*/false});
  }
}

void AnswerParser::Push(std::string_view text, AnswerParts& news) {
  if (ended_ || text.empty()) return;
  answer_ += text;
  Advance(/*at_end=*/false, news);
}

void AnswerParser::PushSpecial(std::string_view spelling, AnswerParts& news) {
  if (!ended_) specials_.emplace_back(answer_.size(), answer_.size() + spelling.size());
  Push(spelling, news);
}

void AnswerParser::Finish(bool was_cut, AnswerParts& news) {
  Advance(/*at_end=*/true, news);
  if (!ended_) CloseRegion(answer_.size(), /*may_be_whole=*/!was_cut, news);
  ended_ = true;
}

bool AnswerParser::in_reasoning() const {
  return current_ != kNoField &&
         settings_.response_template->fields[current_].part == Part::kReasoning;
}

void AnswerParser::Advance(bool at_end, AnswerParts& news) {
  // The earliest match counts, then the longest, and then one that opens.
  const auto rank = [](const Watch& watch) {
    return std::tuple(watch.match.begin, ~watch.match.end, !watch.opens);
  };
  while (!ended_) {
    Watch* first = nullptr;
    size_t undecided = answer_.size();
    for (Watch& watch : watches_) {
      if (!IsActive(watch)) continue;
      Search(watch, at_end);
      if (watch.match.kind == Kind::kNotYet) undecided = std::min(undecided, watch.match.begin);
      if (watch.match.kind == Kind::kFound && (!first || rank(watch) < rank(*first)))
        first = &watch;
    }
    const bool is_certain = first && (at_end || first->match.begin < undecided);
    const size_t plain_end = is_certain ? first->match.begin : undecided;
    if (settings_.text_is_last && current_ == text_field_ && plain_end > position_) {
      watches_.clear();
      return ConsumeUpTo(answer_.size(), news);
    }
    if (!is_certain) return ConsumeUpTo(undecided, news);
    Cross(*first, news);
  }
}

bool AnswerParser::IsActive(const Watch& watch) const {
  if (watch.match.kind == Kind::kOverBudget) return false;
  return watch.opens ? current_ == implicit_ : watch.field == current_;
}

void AnswerParser::Search(Watch& watch, bool at_end) {
  Pattern::Match& match = watch.match;
  if (match.begin >= position_) {
    if (match.kind == Kind::kFound) return;
    const size_t undecided = watch.searched - match.begin;
    const size_t growth = answer_.size() - watch.searched;
    if (!at_end && undecided > kShortMatchBytes && growth < undecided / kGrowthDivisor) return;
  }
  const Field& field = settings_.response_template->fields[watch.field];
  const Pattern& pattern = watch.opens ? *field.open : *field.close;
  const bool skips_strings = field.part == Part::kCalls && !watch.opens;
  const int64_t allowed = Pattern::kFixedSteps + Pattern::kStepsPerByte * std::ssize(answer_);
  int64_t budget = allowed - watch.steps;
  match = pattern.Search(answer_, std::max(position_, match.begin), !at_end, budget);
  while (skips_strings && match.kind == Kind::kFound && match.begin < answer_.size() &&
         IsInString(match.begin)) {
    const size_t step = FirstCharacter(std::string_view(answer_).substr(match.begin)).size;
    match = pattern.Search(answer_, match.begin + step, !at_end, budget);
  }
  watch.steps = allowed - budget;
  watch.searched = answer_.size();
}

bool AnswerParser::IsInString(size_t position) {
  if (!settings_.quotes) return false;
  const Quotes& quotes = *settings_.quotes;
  while (scanned_ < position) {
    const std::string_view rest = std::string_view(answer_).substr(scanned_);
    if (const std::string_view mark = in_string_ ? quotes.close : quotes.open;
        rest.starts_with(mark)) {
      in_string_ = !in_string_;
      scanned_ += mark.size();
    } else {
      scanned_ += quotes.has_escapes && rest.front() == '\\' ? 2 : 1;
    }
  }
  return in_string_;
}

void AnswerParser::Cross(Watch& watch, AnswerParts& news) {
  const Pattern::Match& match = watch.match;
  const bool is_empty = match.begin == match.end;
  if (watch.opens && is_empty && opening_.begin == match.begin) {
    // This region would open and close here for ever.
    watch.match.kind = Kind::kOverBudget;
    return;
  }
  ConsumeUpTo(match.begin, news);
  position_ = match.end;
  if (!watch.opens) {
    // Here transformers gives up on the rest, such as the newline after a closing `$`.
    if (current_ == implicit_ && is_empty && !ProseOf(current_).in_region) ended_ = true;
    return CloseRegion(match.begin, /*may_be_whole=*/true, news);
  }
  // A call that turns out to be malformed continues the text, so that stays open for now.
  const bool is_call = settings_.response_template->fields[watch.field].part == Part::kCalls;
  if (!is_call) CloseRegion(match.begin, /*may_be_whole=*/true, news);
  current_ = watch.field;
  opening_ = match;
  scanned_ = match.end;
  in_string_ = false;
  if (!is_call) Append(current_, "", news);
}

void AnswerParser::ConsumeUpTo(size_t end, AnswerParts& news) {
  if (current_ != kNoField && settings_.response_template->fields[current_].part != Part::kCalls) {
    Write(current_, position_, end, news);
  }
  position_ = end;
}

void AnswerParser::CloseRegion(size_t body_end, bool may_be_whole, AnswerParts& news) {
  const int closed = std::exchange(current_, implicit_);
  if (closed == kNoField) return;
  const Field& field = settings_.response_template->fields[closed];
  if (field.part != Part::kCalls) {
    ProseOf(closed).in_region = false;
    return;
  }
  // A call that the prompt wrote is not the model's. JSON shows by itself whether it is whole.
  const std::string_view body =
      std::string_view(answer_).substr(opening_.end, body_end - opening_.end);
  if (body_end > prefix_end_ && (may_be_whole || field.is_json) && ReadCalls(body, news)) {
    text_.in_region = reasoning_.in_region = false;
    ended_ = is_complete();
    return;
  }
  Write(text_field_, opening_.begin, position_, news);
  if (text_field_ != implicit_) text_.in_region = false;
}

bool AnswerParser::ReadCalls(std::string_view body, AnswerParts& news) {
  const Field& field = *settings_.response_template->Find(Part::kCalls);
  std::optional<OrderedJson> value = field.Value(body, opening_.groups);
  if (!value) return false;
  if (!value->is_array()) value = OrderedJson::array({*std::move(value)});
  std::vector<ToolCall> calls;
  for (const OrderedJson& item : *value) {
    std::optional<ToolCall> call = CallOf(item, settings_);
    if (!call) return false;
    if (calls.empty() || !settings_.one_call) calls.push_back(*std::move(call));
  }
  for (ToolCall& call : calls) news.calls.push_back(std::move(call));
  has_calls_ = has_calls_ || !calls.empty();
  return !calls.empty();
}

AnswerParser::Prose& AnswerParser::ProseOf(int field) {
  return field == text_field_ ? text_ : reasoning_;
}

void AnswerParser::Write(int field, size_t begin, size_t end, AnswerParts& news) {
  const std::string_view answer = answer_;
  if (const size_t known = std::min(end, prefix_end_); begin < known) {
    AnswerParts unused;
    Append(field, answer.substr(begin, known - begin), unused);
    ProseOf(field).held_space.clear();
    begin = known;
  }
  while (begin < end) {
    while (!specials_.empty() && specials_.front().second <= begin) specials_.pop_front();
    const auto [skip_from, skip_to] = specials_.empty() ? std::pair(end, end) : specials_.front();
    Append(field, answer.substr(begin, std::clamp(skip_from, begin, end) - begin), news);
    begin = skip_to;
  }
}

void AnswerParser::Append(int field, std::string_view text, AnswerParts& news) {
  const Field* described =
      field != kNoField ? &settings_.response_template->fields[field] : nullptr;
  const std::string* join = described && described->join ? &*described->join : nullptr;
  Prose& prose = ProseOf(field);
  std::string& out = field == text_field_ ? news.text : news.reasoning;
  if (!std::exchange(prose.in_region, true)) {
    if (std::exchange(prose.had_region, true) && join) out += *join;
    prose.region_has_text = false;
    prose.held_space.clear();
  }
  std::string_view kept = text;
  if (described && described->strips) {
    if (!prose.region_has_text) text = jinja::StripLeft(text);
    kept = jinja::StripRight(text);
  }
  if (!kept.empty()) {
    if (!prose.region_has_text && prose.has_text && !join) out += '\n';
    prose.region_has_text = prose.has_text = true;
    out += std::exchange(prose.held_space, {});
    out += kept;
  }
  prose.held_space += text.substr(kept.size());
}

}  // namespace loraplex
