#include "server/http/translated_api.h"

#include <algorithm>
#include <optional>

namespace loraplex {
namespace {

OrderedJson AsParts(OrderedJson content) {
  if (content.is_array()) return content;
  return OrderedJson::array({{{"type", "text"}, {"text", std::move(content)}}});
}

}  // namespace

void CopyMember(JsonFields& fields, std::string_view name, OrderedJson& target,
                std::string_view new_name) {
  if (const OrderedJson* value = fields.Take(name)) {
    target[std::string(new_name.empty() ? name : new_name)] = *value;
  }
}

std::string RequiredText(JsonFields& fields, std::string_view name) {
  std::optional<std::string> text = fields.Get<std::string>(name);
  if (!text) fields.Refuse(name, "is required");
  return std::move(text).value_or("");
}

OrderedJson TextContent(JsonFields& fields, std::string_view name,
                        std::initializer_list<std::string_view> text_types) {
  static const OrderedJson* const harmless = new OrderedJson{
      {"annotations", true}, {"logprobs", true}, {"cache_control", true}, {"parsed", true}};
  if (const OrderedJson* text = fields.Take(name); text != nullptr && text->is_string())
    return *text;
  OrderedJson message = {{"content", ""}};
  fields.ForEach(name, *harmless, [&](JsonFields& part) {
    const std::string type = RequiredText(part, "type");
    if (std::ranges::count(text_types, type) == 0) {
      return part.Refuse("type", "only text is supported, not " + InQuotes(type));
    }
    AddText(RequiredText(part, "text"), message);
  });
  return std::move(message["content"]);
}

bool HasContent(const OrderedJson& content) {
  return content.is_string() ? !content.get_ref<const std::string&>().empty() : !content.is_null();
}

void AddText(OrderedJson text, OrderedJson& message) {
  OrderedJson& content = message["content"];
  if (!HasContent(content)) {
    content = std::move(text);
    return;
  }
  content = AsParts(std::move(content));
  for (OrderedJson& part : AsParts(std::move(text))) content.push_back(std::move(part));
}

OrderedJson ChatToolCall(std::string_view id, std::string_view name, OrderedJson arguments) {
  return {{"id", id}, {"function", {{"name", name}, {"arguments", std::move(arguments)}}}};
}

}  // namespace loraplex
