#include "server/text/jinja/analysis.h"

#include <set>
#include <span>
#include <string_view>

#include "server/text/jinja/builtins.h"
#include "server/text/jinja/error.h"

namespace loraplex::jinja {
namespace {

// Where a block stands.
struct Place {
  bool optional = false;  // under an `if`, or in a macro
  bool in_loop = false;
  bool in_callable = false;  // Jinja compiles a generation block as it does a macro.
};

// Jinja decides where each name comes from when it compiles a scope. If the scope's first mention
// of it is a `set` that is under no `if`, and no scope around it mentions it at all, it is not
// taken from the caller. So a loop or a macro that reads it before that `set` finds it undefined.
class ScopeAnalysis {
 public:
  ScopeAnalysis(const ScopeAnalysis* outer, Block& block, Place place,
                std::span<const std::string> parameters = {})
      : outer_(outer), block_(block), place_(place), names_(parameters.begin(), parameters.end()) {}

  void Run(std::span<const Expression> defaults = {}) {
    for (const Expression& expression : defaults) Visit(expression, place_.optional);
    VisitOwn(block_, /*under_if=*/false);
    VisitInner(block_, place_);
  }

 private:
  bool Mentions(std::string_view name) const {
    return names_.contains(name) || (outer_ && outer_->Mentions(name));
  }

  void Visit(const Expression& expression, bool optional) {
    const std::string& name = expression.text;
    if (expression.kind == Expression::kVariable) {
      const bool of_call = name == "varargs" || name == "kwargs" || name == "caller";
      if (name == "self" || (of_call && place_.in_callable)) {
        RefuseAt(expression.line, "the special variable ", name);
      }
      names_.insert(name);
    }
    try {
      if (!optional && expression.kind == Expression::kFilter) FindFilter(name);
      if (!optional && expression.kind == Expression::kTest) FindTest(name);
    } catch (const Error& error) {
      FailAt(expression.line, error.message);
    }
    optional = optional || expression.kind == Expression::kConditional;
    for (const Expression& operand : expression.operands) Visit(operand, optional);
  }

  // What runs in this scope itself.
  void VisitOwn(const Block& block, bool under_if) {
    for (const Statement& statement : block.statements) {
      const Statement::Kind kind = statement.kind;
      if (kind == Statement::kIf) {
        for (const Expression& condition : statement.expressions) Visit(condition, true);
        for (const Block& branch : statement.blocks) VisitOwn(branch, /*under_if=*/true);
      } else if (kind != Statement::kMacro && !statement.expressions.empty()) {
        Visit(statement.expressions[0], place_.optional || under_if);
      }
      if (kind == Statement::kMacro && outer_) {
        RefuseAt(statement.line, "a macro within a loop, a macro or a block");
      }
      if ((kind == Statement::kBreak || kind == Statement::kContinue) && !place_.in_loop) {
        FailAt(statement.line, "break or continue outside a loop");
      }
      if (kind == Statement::kFor) continue;
      for (const std::string& name : statement.target.names) {
        if (!under_if && statement.target.attribute.empty() && !Mentions(name)) {
          block_.hidden.push_back(name);
        }
        names_.insert(name);
      }
    }
  }

  // The scopes directly within this one.
  void VisitInner(Block& block, Place place) const {
    for (Statement& statement : block.statements) {
      std::vector<Block>& blocks = statement.blocks;
      if (statement.kind == Statement::kIf) {
        for (Block& branch : blocks) VisitInner(branch, {true, place.in_loop, place.in_callable});
      } else if (statement.kind == Statement::kFor) {
        Block nothing;
        ScopeAnalysis(this, nothing, place).Run(std::span(statement.expressions).subspan(1));
        const Place body{place.optional, true, place.in_callable};
        ScopeAnalysis(this, blocks[0], body, statement.target.names).Run();
        ScopeAnalysis(this, blocks[1], place).Run();
      } else if (statement.kind == Statement::kSetBlock) {
        ScopeAnalysis(this, blocks[0], place).Run();
      } else if (statement.kind == Statement::kMacro || statement.kind == Statement::kGeneration) {
        const Place body{place.optional || statement.kind == Statement::kMacro, false, true};
        ScopeAnalysis(this, blocks[0], body, statement.parameters).Run(statement.expressions);
      }
    }
  }

  const ScopeAnalysis* outer_;
  Block& block_;
  Place place_;
  std::set<std::string_view> names_;
};

}  // namespace

void Analyze(Block& root) { ScopeAnalysis(nullptr, root, {}).Run(); }

}  // namespace loraplex::jinja
