#include "server/text/jinja/expression_parser.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "absl/strings/numbers.h"

namespace loraplex::jinja {
namespace {

// From the loosest to the tightest. Unlike Python's, Jinja's filters and signs bind tighter still.
constexpr std::array<std::string_view, 4> kArithmetic[] = {
    {"+", "-"}, {"~"}, {"*", "/", "//", "%"}};

// Each function extends or replaces `result`, and reads all that binds at least as tightly as it.
class ExpressionParser {
 public:
  explicit ExpressionParser(TokenStream& tokens) : tokens_(tokens) {}

  void ReadTuple(Expression& result, bool conditional) {
    const auto read = conditional ? &ExpressionParser::ReadConditional : &ExpressionParser::ReadOr;
    (this->*read)(result);
    if (tokens_.At(",")) Wrap(result, Expression::kTuple);
    while (tokens_.Skip(",") && !tokens_.At(")") && tokens_.Peek().type != Token::kTagEnd) {
      ReadOperand(result, read);
    }
  }

  void ReadConditional(Expression& result) {
    const TokenStream::Level level(tokens_);
    ReadOr(result);
    while (tokens_.Skip("if")) {
      Wrap(result, Expression::kConditional);
      ReadOperand(result, &ExpressionParser::ReadOr);
      if (tokens_.Skip("else")) {
        ReadOperand(result);
      } else {
        AddConstant(result, Undefined{});
      }
    }
  }

 private:
  using Reader = void (ExpressionParser::*)(Expression&);

  void CountLastOperand(Expression& parent) {
    parent.height = std::max(parent.height, parent.operands.back().height + 1);
    tokens_.CheckNesting(parent.height);
  }

  // Makes `result` the first operand of a new expression, which takes its place.
  void Wrap(Expression& result, Expression::Kind kind, std::string_view text = "") {
    Expression parent{.kind = kind, .line = tokens_.line(), .text = std::string(text)};
    parent.operands.push_back(std::move(result));
    CountLastOperand(parent);
    result = std::move(parent);
  }

  void ReadOperand(Expression& parent, Reader read = &ExpressionParser::ReadConditional) {
    (this->*read)(parent.operands.emplace_back());
    CountLastOperand(parent);
  }

  void AddConstant(Expression& parent, const Value& constant) {
    parent.operands.push_back({.line = tokens_.line(), .constant = constant});
  }

  void ReadOr(Expression& result) {
    ReadAnd(result);
    while (tokens_.Skip("or")) {
      Wrap(result, Expression::kOr);
      ReadOperand(result, &ExpressionParser::ReadAnd);
    }
  }

  void ReadAnd(Expression& result) {
    ReadNot(result);
    while (tokens_.Skip("and")) {
      Wrap(result, Expression::kAnd);
      ReadOperand(result, &ExpressionParser::ReadNot);
    }
  }

  void ReadNot(Expression& result) {
    if (!tokens_.Skip("not")) return ReadComparison(result);
    const TokenStream::Level level(tokens_);
    ReadNot(result);
    Wrap(result, Expression::kNot);
  }

  // Empty if no comparison comes next.
  std::string_view SkipComparison() {
    for (const std::string_view symbol : {"==", "!=", "<", "<=", ">", ">=", "in"}) {
      if (tokens_.Skip(symbol)) return symbol;
    }
    return tokens_.At("in", 1) && tokens_.Skip("not") && tokens_.Skip("in") ? "not in" : "";
  }

  void ReadComparison(Expression& result) {
    ReadArithmetic(result, 0);
    std::string_view symbol = SkipComparison();
    if (!symbol.empty()) Wrap(result, Expression::kComparison);
    for (; !symbol.empty(); symbol = SkipComparison()) {
      result.names.emplace_back(symbol);
      ReadArithmetic(result.operands.emplace_back(), 0);
      CountLastOperand(result);
    }
  }

  void ReadArithmetic(Expression& result, size_t tightness) {
    if (tightness == std::size(kArithmetic)) return ReadFiltered(result);
    ReadArithmetic(result, tightness + 1);
    const auto comes_next = [&](std::string_view symbol) { return tokens_.At(symbol); };
    while (std::ranges::any_of(kArithmetic[tightness], comes_next)) {
      Wrap(result, Expression::kArithmetic, tokens_.Peek().text);
      tokens_.Next();
      ReadArithmetic(result.operands.emplace_back(), tightness + 1);
      CountLastOperand(result);
    }
  }

  void ReadFiltered(Expression& result) {
    ReadSigned(result);
    while (tokens_.At("|") || tokens_.At("is")) {
      if (tokens_.Next().text == "is") {
        ReadTest(result);
      } else {
        Wrap(result, Expression::kFilter);
        result.text = tokens_.ExpectName();
        if (tokens_.At("(")) ReadArguments(result);
      }
    }
    if (tokens_.At("**")) RefuseAt(tokens_.line(), "the operator **");
  }

  void ReadTest(Expression& result) {
    const bool negated = tokens_.Skip("not");
    Wrap(result, Expression::kTest);
    result.text = tokens_.ExpectName();
    if (tokens_.At("(")) {
      ReadArguments(result);
    } else if (const Token::Type next = tokens_.Peek().type;
               next == Token::kSymbol ? tokens_.At("[") || tokens_.At("{")
                                      : next != Token::kTagEnd && !tokens_.At("else") &&
                                            !tokens_.At("or") && !tokens_.At("and")) {
      ReadOperand(result, &ExpressionParser::ReadPostfixed);
    }
    if (negated) Wrap(result, Expression::kNot);
  }

  void ReadSigned(Expression& result) {
    if (!tokens_.At("-") && !tokens_.At("+")) return ReadPostfixed(result);
    const TokenStream::Level level(tokens_);
    const std::string& sign = tokens_.Next().text;
    ReadSigned(result);
    Wrap(result, Expression::kSign, sign);
  }

  void ReadPostfixed(Expression& result) {
    ReadPrimary(result);
    while (true) {
      if (tokens_.At("(")) {
        Wrap(result, Expression::kCall);
        ReadArguments(result);
      } else if (tokens_.Skip("[")) {
        ReadSubscript(result);
      } else if (!tokens_.Skip(".")) {
        return;
      } else if (tokens_.Peek().type == Token::kInteger) {
        Wrap(result, Expression::kItem);
        ReadOperand(result, &ExpressionParser::ReadPrimary);
      } else {
        Wrap(result, Expression::kAttribute);
        result.text = tokens_.ExpectName();
      }
    }
  }

  void ReadSubscript(Expression& result) {
    Wrap(result, Expression::kItem);
    if (tokens_.At("]")) tokens_.FailExpecting("an index");
    do {
      if (tokens_.At(":") || tokens_.At("]")) {
        AddConstant(result, None{});
      } else {
        ReadOperand(result);
      }
    } while (result.operands.size() < 4 && tokens_.Skip(":"));
    if (result.operands.size() > 2) result.kind = Expression::kSlice;
    if (result.operands.size() == 3) AddConstant(result, None{});
    if (tokens_.At(",")) RefuseAt(tokens_.line(), "an index with a comma");
    tokens_.Expect("]");
  }

  // Says whether another item comes before `closer`, and passes the comma or the closer.
  bool HasItem(std::string_view closer, bool first) {
    if (!first && !tokens_.At(closer) && !tokens_.Skip(",")) tokens_.FailExpecting(closer);
    return !tokens_.Skip(closer);
  }

  void ReadArguments(Expression& call) {
    tokens_.Expect("(");
    while (HasItem(")", call.operands.size() == 1)) {
      tokens_.CheckArguments(call.operands.size());
      if (tokens_.At("*") || tokens_.At("**")) RefuseAt(tokens_.line(), "unpacking arguments");
      if (tokens_.At("=", 1)) {
        call.names.push_back(tokens_.ExpectName());
        tokens_.Next();
      } else if (!call.names.empty()) {
        tokens_.FailExpecting("a keyword");
      }
      ReadOperand(call);
    }
  }

  void ReadPrimary(Expression& result) {
    result.line = tokens_.line();
    const Token::Type type = tokens_.Peek().type;
    if (type == Token::kName) return ReadName(result);
    if (type == Token::kInteger || type == Token::kFloat) return ReadNumber(result);
    if (type == Token::kString) {
      result.kind = Expression::kString;
      while (tokens_.Peek().type == Token::kString) result.text += tokens_.Next().text;
    } else if (tokens_.Skip("[")) {
      result.kind = Expression::kList;
      while (HasItem("]", result.operands.empty())) ReadOperand(result);
    } else if (tokens_.Skip("{")) {
      result.kind = Expression::kDict;
      while (HasItem("}", result.operands.empty())) {
        ReadOperand(result);
        tokens_.Expect(":");
        ReadOperand(result);
      }
    } else if (!tokens_.Skip("(")) {
      tokens_.FailExpecting("a value");
    } else if (tokens_.Skip(")")) {
      result.kind = Expression::kTuple;
    } else {
      ReadTuple(result, /*conditional=*/true);
      tokens_.Expect(")");
    }
  }

  void ReadName(Expression& result) {
    const std::string& name = tokens_.Next().text;
    if (name == "true" || name == "True" || name == "false" || name == "False") {
      result.constant = name == "true" || name == "True";
    } else if (name == "none" || name == "None") {
      result.constant = None{};
    } else {
      result.kind = Expression::kVariable;
      result.text = name;
    }
  }

  void ReadNumber(Expression& result) {
    const Token& token = tokens_.Next();
    if (int64_t integer = 0; absl::SimpleAtoi(token.text, &integer)) {
      result.constant = integer;
    } else if (double number = 0; token.type == Token::kFloat &&
                                  absl::SimpleAtod(token.text, &number) && std::isfinite(number)) {
      result.constant = number;
    } else {
      RefuseAt(token.line, "a number as large as ", Printable(token.text, 30));
    }
  }

  TokenStream& tokens_;
};

}  // namespace

Expression ParseExpression(TokenStream& tokens) {
  Expression result;
  ExpressionParser(tokens).ReadConditional(result);
  return result;
}

Expression ParseExpressions(TokenStream& tokens, bool conditional) {
  Expression result;
  ExpressionParser(tokens).ReadTuple(result, conditional);
  return result;
}

}  // namespace loraplex::jinja
