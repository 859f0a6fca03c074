#include "common/ordered_json.h"

#include "common/json_file.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

class TreeBuilder final : public nlohmann::json_sax<OrderedJson> {
 public:
  explicit TreeBuilder(DuplicateKeys duplicates) : duplicates_(duplicates) {}

  const absl::Status& error() const { return error_; }
  OrderedJson TakeRoot() { return std::move(root_); }

  bool null() override { return Add(nullptr); }
  bool boolean(bool value) override { return Add(value); }
  bool number_integer(int64_t value) override { return Add(value); }
  bool number_unsigned(uint64_t value) override { return Add(value); }
  bool number_float(double value, const std::string& text) override {
    if (text.find_first_of(".eE") != std::string::npos) return Add(value);
    return Add(OrderedJson::binary({text.begin(), text.end()}));
  }
  bool string(std::string& value) override { return Add(std::move(value)); }
  bool binary(binary_t&) override { return false; }

  bool start_object(size_t) override { return Enter(nullptr); }
  bool start_array(size_t) override { return Enter(OrderedJson::array()); }
  bool end_object() override { return Leave(std::move(open_.back().object).Build()); }
  bool end_array() override { return Leave(std::move(open_.back().list)); }
  bool key(std::string& name) override {
    if (duplicates_ == DuplicateKeys::kRefuse && open_.back().object.Has(name)) {
      error_ = Invalid("duplicate key ", Excerpt(name));
    }
    open_.back().key = std::move(name);
    return error_.ok();
  }
  bool parse_error(size_t byte, const std::string&, const OrderedJson::exception&) override {
    error_ = Invalid("not valid JSON at byte ", byte);
    return false;
  }

 private:
  // An object, unless `list` is an array.
  struct Container {
    OrderedJson list;
    ObjectBuilder object;
    std::string key;
  };

  bool Add(OrderedJson value) {
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (Container& last = open_.back(); last.list.is_array()) {
      last.list.push_back(std::move(value));
    } else {
      last.object[last.key] = std::move(value);
    }
    return true;
  }
  bool Enter(OrderedJson list) {
    open_.emplace_back().list = std::move(list);
    if (std::ssize(open_) > kMaxJsonDepth) {
      error_ = Invalid("JSON nested more than ", kMaxJsonDepth, " deep");
    }
    return error_.ok();
  }
  bool Leave(OrderedJson value) {
    open_.pop_back();
    return Add(std::move(value));
  }

  const DuplicateKeys duplicates_;
  std::vector<Container> open_;
  OrderedJson root_;
  absl::Status error_;
};

void AppendScalar(const OrderedJson& value, std::string& text) {
  text += value.dump(-1, ' ', /*ensure_ascii=*/false, OrderedJson::error_handler_t::replace);
}

void Append(const OrderedJson& value, std::string& text) {
  if (value.is_binary()) {
    text.append(value.get_binary().begin(), value.get_binary().end());
    return;
  }
  if (!value.is_structured()) return AppendScalar(value, text);
  text += value.is_object() ? '{' : '[';
  for (auto item = value.begin(); item != value.end(); ++item) {
    if (item != value.begin()) text += ", ";
    if (value.is_object()) {
      AppendScalar(item.key(), text);
      text += ": ";
    }
    Append(*item, text);
  }
  text += value.is_object() ? '}' : ']';
}

}  // namespace

absl::StatusOr<OrderedJson> ParseOrderedJson(std::string_view text, DuplicateKeys duplicates) {
  // The library would take a null byte for the end of the text.
  if (const size_t byte = text.find('\0'); byte != std::string_view::npos) {
    return Invalid("not valid JSON at byte ", byte + 1);
  }
  TreeBuilder builder(duplicates);
  if (!OrderedJson::sax_parse(text, &builder)) return builder.error();
  return absl::StatusOr<OrderedJson>(std::in_place, builder.TakeRoot());
}

std::string DumpOrderedJson(const OrderedJson& value) {
  std::string text;
  Append(value, text);
  return text;
}

const OrderedJson& Member(const OrderedJson& object, std::string_view name) {
  static const OrderedJson* const null = new OrderedJson;
  const auto found = object.find(name);
  return found != object.end() ? *found : *null;
}

OrderedJson& ObjectBuilder::operator[](const std::string& key) {
  const auto [place, is_new] = places_.try_emplace(key, members_.size());
  if (is_new) members_.emplace_back(key, nullptr);
  return members_[place->second].second;
}

OrderedJson ObjectBuilder::Build() && {
  OrderedJson object = OrderedJson::object();
  // The object is a vector of pairs. Its own ways to add one would search it first.
  auto& members = object.get_ref<OrderedJson::object_t&>();
  members.reserve(members_.size());
  for (auto& [key, value] : members_) members.emplace_back(std::move(key), std::move(value));
  return object;
}

}  // namespace loraplex
