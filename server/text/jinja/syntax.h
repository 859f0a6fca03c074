#ifndef LORAPLEX_SERVER_TEXT_JINJA_SYNTAX_H_
#define LORAPLEX_SERVER_TEXT_JINJA_SYNTAX_H_

#include <string>
#include <vector>

#include "server/text/jinja/value.h"

// The tree of a parsed template. kMaxNesting bounds its height, so code may recurse over it. The
// comment beside each kind of node lists the members that such a node uses.
namespace loraplex::jinja {

struct Expression {
  enum Kind {
    kConstant,     // `constant`
    kString,       // `text`
    kVariable,     // `text`
    kList,         // operands: the items
    kTuple,        // operands: the items
    kDict,         // operands: key, value, key, value...
    kAttribute,    // operands: the object. `text` is the name.
    kItem,         // operands: object, key
    kSlice,        // operands: object, start, stop, step
    kCall,         // operands: the callee, then the arguments. `names` has the last ones' keywords.
    kFilter,       // as kCall, with the input first. `text` is the name.
    kTest,         // as kFilter
    kSign,         // operands: one. `text` is the symbol.
    kArithmetic,   // operands: left, right. `text` is the symbol.
    kComparison,   // operands: two or more. `names` has the symbols between them.
    kNot,          // operands: one
    kAnd,          // operands: left, right
    kOr,           // operands: left, right
    kConditional,  // operands: value, condition, other value
  };

  Kind kind = kConstant;
  int line = 0;
  int height = 1;
  Value constant;
  std::string text;
  std::vector<std::string> names;
  std::vector<Expression> operands;
};

// A target is what `set` or `for` assigns to: one variable, several variables that unpack a
// sequence, or an attribute of a namespace.
struct Target {
  std::vector<std::string> names;
  bool unpacks = false;
  std::string attribute;
};

struct Block {
  std::vector<Statement> statements;
  // If the block has a scope of its own, these variables are undefined in it until it sets them,
  // even if the caller gave them a value.
  std::vector<std::string> hidden;
};

struct Statement {
  enum Kind {
    kPrint,       // expressions: one
    kIf,          // expressions: the conditions. blocks: one for each, then that of `else`.
    kFor,         // `target`. expressions: the items, maybe a condition. blocks: body, `else`.
    kSet,         // `target`. expressions: one
    kSetBlock,    // `target`. blocks: one
    kMacro,       // `target`, `parameters`. expressions: the last ones' defaults. blocks: one
    kGeneration,  // blocks: one
    kBreak,
    kContinue,
  };

  Kind kind = kPrint;
  int line = 0;
  Target target;
  std::vector<std::string> parameters;
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
};

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_SYNTAX_H_
