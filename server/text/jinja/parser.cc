#include "server/text/jinja/parser.h"

#include <algorithm>
#include <initializer_list>

#include "server/text/jinja/expression_parser.h"
#include "server/text/jinja/token_stream.h"

namespace loraplex::jinja {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view source) : tokens_(Tokenize(source)) {}

  // Reads up to one of the tags `ends`, and past its name, which it returns. With no `ends`, reads
  // to the end of the template.
  std::string_view ReadBlock(Block& block, std::initializer_list<std::string_view> ends) {
    const TokenStream::Level level(tokens_);
    while (tokens_.Peek().type != Token::kEnd) {
      const Token& token = tokens_.Next();
      for (const std::string_view end : ends) {
        if (token.type == Token::kBlockBegin && tokens_.Skip(end)) return end;
      }
      Statement& statement = block.statements.emplace_back();
      statement.line = token.line;
      if (token.type == Token::kText) {
        statement.expressions.push_back(
            {.kind = Expression::kString, .line = token.line, .text = token.text});
        continue;
      }
      if (token.type == Token::kPrintBegin) {
        statement.expressions.push_back(ParseExpressions(tokens_, /*conditional=*/true));
      } else {
        ReadStatement(statement);
      }
      tokens_.ExpectTagEnd();
    }
    if (!std::empty(ends)) tokens_.FailExpecting(*ends.begin());
    return "";
  }

 private:
  // Finishes the opening tag, and reads one more block of `statement`.
  std::string_view ReadBody(Statement& statement, std::initializer_list<std::string_view> ends) {
    tokens_.Skip(":");
    tokens_.ExpectTagEnd();
    return ReadBlock(statement.blocks.emplace_back(), ends);
  }

  void ReadStatement(Statement& statement) {
    const std::string& tag = tokens_.ExpectName();
    if (tag == "if") return ReadIf(statement);
    if (tag == "for") return ReadFor(statement);
    if (tag == "set") return ReadSet(statement);
    if (tag == "macro") return ReadMacro(statement);
    if (tag == "break" || tag == "continue") {
      statement.kind = tag == "break" ? Statement::kBreak : Statement::kContinue;
    } else if (tag == "generation") {
      statement.kind = Statement::kGeneration;
      ReadBody(statement, {"endgeneration"});
    } else if (tag.starts_with("end") || tag == "else" || tag == "elif") {
      FailAt(statement.line, "the tag ", tag, " is out of place");
    } else {
      RefuseAt(statement.line, "the tag ", tag);
    }
  }

  void ReadIf(Statement& statement) {
    statement.kind = Statement::kIf;
    std::string_view end = "elif";
    while (end == "elif") {
      statement.expressions.push_back(ParseExpressions(tokens_, /*conditional=*/false));
      end = ReadBody(statement, {"endif", "elif", "else"});
    }
    ReadElse(statement, end, "endif");
  }

  void ReadElse(Statement& statement, std::string_view found, std::string_view end) {
    if (found == end) {
      statement.blocks.emplace_back();
    } else {
      ReadBody(statement, {end});
    }
  }

  void ReadFor(Statement& statement) {
    statement.kind = Statement::kFor;
    ReadTarget(statement.target);
    tokens_.Expect("in");
    statement.expressions.push_back(ParseExpressions(tokens_, /*conditional=*/false));
    if (tokens_.Skip("if")) statement.expressions.push_back(ParseExpression(tokens_));
    if (tokens_.At("recursive")) RefuseAt(tokens_.line(), "a recursive loop");
    ReadElse(statement, ReadBody(statement, {"endfor", "else"}), "endfor");
  }

  void ReadSet(Statement& statement) {
    ReadTarget(statement.target);
    if (!statement.target.unpacks && tokens_.Skip(".")) {
      statement.target.attribute = tokens_.ExpectName();
    }
    if (tokens_.At("|")) RefuseAt(tokens_.line(), "a filter on a set block");
    if (tokens_.Skip("=")) {
      statement.kind = Statement::kSet;
      statement.expressions.push_back(ParseExpressions(tokens_, /*conditional=*/true));
    } else {
      statement.kind = Statement::kSetBlock;
      ReadBody(statement, {"endset"});
    }
  }

  void ReadMacro(Statement& statement) {
    statement.kind = Statement::kMacro;
    statement.target.names.push_back(ReadNewName());
    tokens_.Expect("(");
    while (!tokens_.Skip(")")) {
      if (!statement.parameters.empty()) tokens_.Expect(",");
      statement.parameters.push_back(ReadNewName());
      tokens_.CheckArguments(statement.parameters.size());
      if (tokens_.At("=") || !statement.expressions.empty()) {
        tokens_.Expect("=");
        statement.expressions.push_back(ParseExpression(tokens_));
      }
    }
    ReadBody(statement, {"endmacro"});
  }

  void ReadTarget(Target& target) {
    const bool parenthesized = tokens_.Skip("(");
    do {
      if (tokens_.At("(")) RefuseAt(tokens_.line(), "nested unpacking");
      target.names.push_back(ReadNewName());
    } while (tokens_.Skip(","));
    target.unpacks = target.names.size() > 1;
    if (parenthesized) tokens_.Expect(")");
  }

  const std::string& ReadNewName() {
    for (const char* name : {"loop", "true", "True", "false", "False", "none", "None"}) {
      if (tokens_.At(name)) RefuseAt(tokens_.line(), "assigning to ", name);
    }
    return tokens_.ExpectName();
  }

  TokenStream tokens_;
};

}  // namespace

Block ParseTemplate(std::string_view source) {
  Block block;
  Parser(source).ReadBlock(block, {});
  return block;
}

}  // namespace loraplex::jinja
